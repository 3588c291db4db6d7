"""A call that ttnn refuses only when it runs moves to the host, announced."""

import pytest
import torch
from torch import nn

import tico
from tests.devices.models import Mlp, X, converted
from tests.devices.ttnn.test_faults import DEVICES, IDS, TwoStates, armed, raising
from tests.lowering.harness import Net
from tico.errors import DeviceError, TicoWarning

pytestmark = pytest.mark.usefixtures("ideal_emulator")

REFUSAL = raising(RuntimeError("TT_FATAL @ op.cpp:7: fits\ninfo:\nbeyond max L1 size\nbacktrace:\n..."))
ALWAYS = [REFUSAL] * 20


def on_host(session):
    return [entry["operator"] for entry in session.report()["host_ops"]]


@pytest.mark.parametrize("device", DEVICES)
def test_the_operator_runs_on_the_host_from_then_on(device, monkeypatch):
    armed(monkeypatch, device, "sin").extend(ALWAYS)
    with tico.load(converted(Mlp()), device, "fp32") as session:
        with pytest.warns(TicoWarning, match=r"SIN at models.py:\d+: ttnn.sin was refused .*: beyond max L1 size$"):
            first = session(X)
        assert on_host(session) == ["SIN"]
        assert first.shape == session(X).shape == Mlp()(X).shape
        if device == "emulator":
            torch.testing.assert_close([first, session(-X)], [Mlp()(X), Mlp()(-X)])


@pytest.mark.ttnn
def test_a_report_before_any_run_finds_it_too(monkeypatch):
    armed(monkeypatch, "mock", "sin").extend(ALWAYS)
    with tico.load(converted(Mlp()), "mock") as session, pytest.warns(TicoWarning, match="SIN"):
        assert on_host(session) == ["SIN"]


@pytest.mark.parametrize("device", DEVICES)
def test_without_fallback_it_is_an_error(device, monkeypatch):
    armed(monkeypatch, device, "sin").extend(ALWAYS)
    session = tico.load(converted(Mlp()), device, fallback=False)
    with session, pytest.raises(DeviceError, match=r"beyond max L1 size\n  in ttnn.sin"):
        session(X)


@pytest.mark.parametrize("words", ["Out of Memory: Not enough space to allocate 64 B DRAM buffer", "TIMEOUT: device"])
def test_a_device_in_trouble_is_no_refusal(words, monkeypatch):
    armed(monkeypatch, "emulator", "sin").append(raising(RuntimeError(words)))
    with tico.load(converted(Mlp()), "emulator") as session:
        with pytest.raises(DeviceError, match=words):
            session(X)
        assert on_host(session) == []


@pytest.mark.parametrize("options", [{}, {"mesh": (1, 2)}, {"timeout": 60}], ids=str)
def test_of_a_fused_operator_only_the_refused_part_moves(options, monkeypatch):
    armed(monkeypatch, "emulator", "linear").extend(ALWAYS)
    module = Net(lambda m, x: nn.functional.gelu(m.layer(x)), layer=nn.Linear(8, 8))
    with tico.load(converted(module), "emulator", "fp32", **options) as session:
        with pytest.warns(TicoWarning, match="FULLY_CONNECTED"):
            torch.testing.assert_close(session(X), module(X))
        assert on_host(session) == ["FULLY_CONNECTED"]


def test_a_state_moves_on_once(monkeypatch):
    armed(monkeypatch, "emulator", "cos").extend(ALWAYS)
    reference = TwoStates()
    with tico.load(converted(TwoStates(), X, IDS), "emulator", "fp32") as session:
        with pytest.warns(TicoWarning, match="COS"):
            results = [session(X, IDS) for _ in range(3)]
        torch.testing.assert_close(results, [reference(X, IDS) for _ in range(3)])
        assert on_host(session) == ["COS"]
