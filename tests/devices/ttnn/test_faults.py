"""A device that runs out of memory, and calls that fail part-way."""

import threading
from contextlib import closing

import pytest
import torch
from torch import nn

import tico
from tests.devices.models import X, converted
from tico.devices.ttnn import device as device_module
from tico.devices.ttnn.chips.mock import open_mock
from tico.devices.ttnn.emulator import EMULATIONS, Emulator
from tico.errors import DeviceError, InputError
from tico.runtime.session import loaded_model

pytestmark = pytest.mark.usefixtures("ideal_emulator")

DEVICES = ["emulator", pytest.param("mock", marks=pytest.mark.ttnn)]
IDS = torch.tensor([0, 1, 2])


class TwoStates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.ones(3, 8))
        self.register_buffer("second", torch.ones(3, 8))

    def forward(self, x, ids):
        self.first.add_(x[ids].sin())
        self.second.add_(self.first.cos())
        return self.second * 2


class Outer(nn.Module):
    def forward(self, column, row):
        return (column.exp() + row).sum(1)


@pytest.fixture(scope="module")
def stateful():
    return converted(TwoStates(), X, IDS)


@pytest.fixture
def mock():
    with closing(open_mock()) as device:
        yield device


def armed(monkeypatch, device, name):
    """A list. The ttnn function takes an item from it at each call, and calls it first unless it is None."""
    faults = []

    def wrapped(function):
        def call(*args, **kwargs):
            if faults and (fault := faults.pop(0)):
                fault()
            return function(*args, **kwargs)

        return call

    if device == "emulator":
        monkeypatch.setitem(EMULATIONS, f"ttnn.{name}", wrapped(EMULATIONS[f"ttnn.{name}"]))
    else:
        with closing(open_mock()) as mock:
            monkeypatch.setattr(mock.ttnn, name, wrapped(getattr(mock.ttnn, name)))
    return faults


def raising(kind):
    def fault():
        raise kind

    return fault


def assert_goes_on_as(session, reference):
    result, expected = session(X, IDS), reference(X, IDS)
    assert session.report()["host_ops"] == []
    if session.device == "mock":
        assert result.shape == expected.shape
    else:
        torch.testing.assert_close(result, expected)


def assert_needs_reset(session):
    for _ in range(2):
        with pytest.raises(DeviceError, match=r"earlier call failed.*reset\(\)"):
            session(X, IDS)
        session.report()
    session.reset()
    assert_goes_on_as(session, TwoStates())


FAILURES = pytest.mark.parametrize(
    ("raised", "seen"), [(RuntimeError, DeviceError), (KeyboardInterrupt, KeyboardInterrupt)]
)


@FAILURES
@pytest.mark.parametrize("device", DEVICES)
def test_a_failure_before_any_change_leaves_the_state(stateful, device, raised, seen, monkeypatch):
    faults, reference = armed(monkeypatch, device, "sin"), TwoStates()
    with tico.load(stateful, device, "fp32") as session:
        assert_goes_on_as(session, reference)
        faults.append(raising(raised))
        with pytest.raises(seen) as caught:
            session(X, IDS)
        assert "reset" not in str(caught.value).partition("\n  in ")[0]
        with pytest.raises(InputError, match="index 3"):
            session(X, IDS + 1)
        assert_goes_on_as(session, reference)


@FAILURES
@pytest.mark.parametrize("device", DEVICES)
def test_a_failure_between_two_changes_needs_a_reset(stateful, device, raised, seen, monkeypatch):
    faults = armed(monkeypatch, device, "copy")
    with tico.load(stateful, device, "fp32") as session:
        faults += [None, raising(raised)]
        with pytest.raises(seen, match=r"call reset\(\)"):
            session(X, IDS)
        assert_needs_reset(session)


def test_a_failed_replay_needs_a_reset(stateful, monkeypatch):
    faults = armed(monkeypatch, "emulator", "copy")
    with tico.load(stateful, "emulator", "fp32", trace=True) as session:
        for _ in range(3):
            session(X, IDS)
        faults += [None, raising(RuntimeError)]
        with pytest.raises(DeviceError, match=r"call reset\(\)"):
            session(X, IDS)
        assert_needs_reset(session)


@pytest.mark.parametrize("device", DEVICES)
def test_a_timeout_needs_a_reset(stateful, device, monkeypatch):
    faults, unstuck = armed(monkeypatch, device, "copy"), threading.Event()
    monkeypatch.setattr(device_module, "_GRACE_SECONDS", 60)
    with tico.load(stateful, device, "fp32", timeout=600) as session:
        session(X, IDS)
        faults += [None, unstuck.wait]
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match=r"(?s)timed out.*call reset\(\)"):
            patch.setattr(loaded_model(session).latest_runner(), "_timeout", 0.1)
            session(X, IDS)
        unstuck.set()
        faults.clear()
        assert_needs_reset(session)


def test_an_interrupted_reset_needs_another(stateful, monkeypatch):
    with tico.load(stateful, "emulator", "fp32") as session:
        session(X, IDS)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Emulator, "write", lambda *_: raising(KeyboardInterrupt)())
            session.reset()
        assert_needs_reset(session)


def memory(mock, kind):
    return mock.ttnn.get_memory_view(mock.handle, getattr(mock.ttnn.BufferType, kind))


def ballast(mock, kind, left_free):
    """A tensor that takes all but some bytes of each bank."""
    ttnn, view = mock.ttnn, memory(mock, kind)
    shape = 32 * view.num_banks, 32 * ((view.largest_contiguous_bytes_free_per_bank - left_free) // 2048)
    return ttnn.empty(shape, ttnn.bfloat16, ttnn.TILE_LAYOUT, mock.handle, getattr(ttnn, f"{kind}_MEMORY_CONFIG"))


@pytest.mark.ttnn
@pytest.mark.parametrize(
    ("kind", "left_free", "message"),
    [
        ("DRAM", 100_000, r"(?s)model's weights: Out of Memory.*DRAM is full"),
        ("L1", 8192, r"(?s)ttnn\.linear.*L1 memory"),
    ],
)
@pytest.mark.filterwarnings("ignore:ttnn refused the optimized plan")
def test_a_full_device_says_so_and_keeps_nothing(mock, kind, left_free, message):
    x = torch.ones(512, 512)
    model = converted(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), x)
    before, taken = memory(mock, "DRAM").total_bytes_allocated_per_bank, ballast(mock, kind, left_free)
    with pytest.raises(DeviceError, match=message) as kept, tico.load(model, "mock", fallback=False) as session:
        session(x)
    mock.deallocate(taken)
    assert kept.value and memory(mock, "DRAM").total_bytes_allocated_per_bank == before
    with tico.load(model, "mock", fallback=False) as session:
        assert session(x).shape == (512, 512)


@pytest.mark.ttnn
def test_activations_that_do_not_fit_leave_the_session_usable(mock):
    size = torch.export.Dim("size")
    model = tico.convert(Outer().eval(), (torch.ones(8, 1), torch.ones(1, 8)), dynamic_shapes=({0: size}, {1: size}))
    with tico.load(model, "mock", fallback=False) as session:
        before = memory(mock, "DRAM").total_bytes_allocated_per_bank
        with pytest.raises(DeviceError, match=r"(?s)Out of Memory.*test_faults\.py.*smaller batch") as kept:
            session(torch.ones(100_000, 1), torch.ones(1, 100_000))
        assert kept.value and memory(mock, "DRAM").total_bytes_allocated_per_bank == before
        assert session(torch.ones(64, 1), torch.ones(1, 64)).shape == (64,)
