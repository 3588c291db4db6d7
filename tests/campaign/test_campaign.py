"""The campaign's own machinery, with the emulator in the simulator's place."""

import pytest

from tests.campaign import cases, runner
from tests.campaign.journal import Journal
from tests.campaign.layers import FAMILIES
from tests.standalone.test_repro import Faulty, changed
from tico.devices.ttnn.device import DeviceLost


class Chip(Faulty):
    is_lost, end = False, None


def campaign(monkeypatch, path, names, function="", fault=None):
    opened = []
    monkeypatch.setattr(runner, "open_simulator", lambda _: opened.append(Chip(function, fault)) or opened[-1])
    by_name = {case.name: case for case in cases.all_cases("wormhole")}
    records = runner.run_cases([by_name[name] for name in names], "wormhole", Journal(path), 600)
    return [record["status"] for record in records], opened


def confirmed(path):
    return {entry.kind.partition("(")[0] for entry in Journal(path).entries()}


def test_a_kind_that_was_wrong_once_is_not_confirmed(monkeypatch, tmp_path):
    path, names = tmp_path / "journal", ["call/exp/bfloat16", "call/tanh/bfloat16"]
    assert campaign(monkeypatch, path, names, "ttnn.tanh", changed(lambda y: y * 1.1))[0] == ["passed", "wrong"]
    assert confirmed(path) == {"exp"}
    path.write_text(path.read_text() + '\n{"case": "cut sh')
    assert campaign(monkeypatch, path, names[1:])[0] == ["passed"]  # once it is mended
    assert confirmed(path) == {"exp", "tanh"}


def test_it_goes_on_after_an_abort_with_a_new_simulator(monkeypatch, tmp_path):
    def abort(function, *args, **kwargs):
        monkeypatch.setattr(Chip, "is_lost", True)
        raise DeviceLost("ttsim aborted")

    statuses, opened = campaign(
        monkeypatch, tmp_path / "journal", ["call/exp/bfloat16", "call/tanh/bfloat16"], "ttnn.exp", abort
    )
    assert (statuses, len(opened), confirmed(tmp_path / "journal")) == (["aborted", "passed"], 2, {"tanh"})


def test_only_the_unconfirmed_calls_of_a_zoo_model_run(monkeypatch, tmp_path):
    path = tmp_path / "journal"
    assert campaign(monkeypatch, path, ["zoo/tiny-gpt2", "zoo/tiny-distilgpt2"])[0] == ["passed"] * 2
    first, second = (record["calls"] for record in Journal(path).records.values())
    assert second == [] and {"scaled_dot_product_attention", "layer_norm"} <= confirmed(path) and len(first) < 20


@pytest.mark.parametrize("family", FAMILIES)
def test_a_case_is_the_same_each_time(family):
    (_, first, _), (_, second, _) = (cases.layer_of(family, 1, "wormhole") for _ in range(2))
    assert all(a.equal(b) for a, b in zip(first, second, strict=True))
