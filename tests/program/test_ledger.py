"""The ledger of confirmed kinds: what it lists, and what a report makes of it."""

import pytest
import torch
from torch import nn

import tico
from tests.campaign.journal import is_optimistic
from tests.lowering.harness import program_of
from tests.program.witness.rows import T, row
from tests.support import ROOT
from tests.zoo import ZOO
from tico.devices.ttnn.device import TESTED_TTNN
from tico.program import ledger
from tico.program.calls import FUNCTIONS
from tico.program.specs import FLOAT32, L1, ROW_MAJOR, compute_config
from tico.runtime.choice import ARCHITECTURES


def kind(*args, **kwargs):
    return ledger.kind_of(row(*args, **kwargs).build()[1])


def pool(channels, window):
    image = T((1, 1, 64, channels), layout=ROW_MAJOR)
    return kind("avg_pool2d", image, 1, 8, 8, channels, [window] * 2, [1, 1], [0, 0])


def test_what_selects_a_kernel_or_its_path_makes_another_kind():
    x = T((40, 64))
    kinds = [
        kind("add", x, x),
        kind("multiply", x, x),
        kind("add", x, T((40, 64), FLOAT32)),
        kind("add", x, T((40, 64), memory=L1)),
        kind("add", x, T((1, 64))),
        kind("add", x, T((40, 1))),
        kind("add", x, 2.0),
        kind("clone", x),
        kind("clone", T((40, 64), layout=ROW_MAJOR)),
        *(kind("softmax", x, compute_kernel_config=compute_config(fidelity)) for fidelity in ("LoFi", "HiFi4")),
        kind("softmax", x, compute_kernel_config=compute_config(fp32_dest_acc_en=False)),
        *(pool(*sizes) for sizes in [(128, 2), (160, 2), (128, 6)]),
    ]
    assert len(set(kinds)) == len(kinds)


def test_other_sizes_and_numbers_do_not():
    assert kind("add", T((40, 64)), 2.0) == kind("add", T((3, 7, 500)), -1.0)
    assert pool(32, 2) == pool(128, 5)
    assert kind("reshape", T((2, 32, 8)), (64, 8)) is None  # a view launches nothing


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_function_has_been_confirmed(arch):
    confirmed = {e.kind.partition("(")[0] for e in ledger.entries() if (e.chip, e.ttnn) == (arch, TESTED_TTNN)}
    missing = {name.rpartition(".")[2] for name in FUNCTIONS} - confirmed
    assert missing == ({"all_reduce"} if arch == "blackhole" else set())  # ttsim cannot connect two Blackholes


def test_the_manual_lists_each_kind_for_which_the_emulator_is_an_optimist():
    page = (ROOT / "docs/simulator.md").read_text(encoding="utf-8")
    assert [entry for entry in ledger.entries() if is_optimistic(entry) and f"`{entry.kind}`" not in page] == []


REAL = [pytest.param(model.real, id=name, marks=[pytest.mark.slow, pytest.mark.hub]) for name, model in ZOO.items()]


@pytest.mark.parametrize("make", [*(pytest.param(model.tiny, id=f"tiny-{name}") for name, model in ZOO.items()), *REAL])
def test_the_zoo_has_no_unconfirmed_call(make):
    """After a change of lowering, `python -m tests.campaign --write` confirms the new kinds."""
    model = tico.convert(*make())
    for arch in ARCHITECTURES:
        program = program_of(model, arch=arch)
        assert program.calls and ledger.unconfirmed(program, arch, TESTED_TTNN) == []


def network():
    return tico.convert(nn.Sequential(nn.Linear(64, 64), nn.Softmax(-1)).eval(), (torch.randn(64, 64),))


@pytest.fixture
def without_softmax(monkeypatch):
    kept = [entry for entry in ledger.entries() if not entry.kind.startswith("softmax")]
    monkeypatch.setattr(ledger.confirmed, "entries", lambda: kept)


def test_the_report_lists_the_calls_outside_the_ledger(without_softmax):
    with tico.load(network(), "emulator", fallback=False) as session:
        (call,) = session.report()["unconfirmed"]
    assert call["function"] == "ttnn.softmax" and "activation.py:" in call["source"]


def test_another_version_of_ttnn_has_confirmed_nothing():
    program = program_of(network())
    assert len(ledger.unconfirmed(program, "wormhole", "0.99.0")) == len(program.calls) == 2


@pytest.mark.ttnn
def test_check_lists_them_too(without_softmax, tt_export):
    network().save("model.circle")
    printed = tt_export("check", "model.circle").output
    assert "unconfirmed      1, of kinds" in printed and ": softmax(bf16, HiFi3" in printed
