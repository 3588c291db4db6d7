"""Sessions on the real ttnn's mock chip."""

import gc
import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tico
from benchmarks import soak
from tests.devices.models import Counter, Mlp, X, converted, two_layers
from tico.devices.ttnn.chips.card import card_present
from tico.devices.ttnn.chips.mock import open_mock
from tico.errors import DeviceError, InputError, TicoWarning

pytestmark = pytest.mark.ttnn


@pytest.fixture(scope="module")
def mlp():
    return converted(Mlp())


@pytest.fixture
def mock():
    """The process's mock, of which the test holds no share."""
    gc.collect()
    device = open_mock()
    device.close()
    return device


def test_a_run_gives_shapes_and_launches_but_no_numbers():
    with tico.load(converted(two_layers(), X), device="mock") as session:
        result, report = session(X), session.report()
    assert (result.device.type, result.shape, result.dtype) == ("meta", (3, 4), torch.float32)
    assert (report["host_ops"], report["calls"], report["launches"]) == ([], 2, 2)


def test_launches_are_those_of_a_warm_run(mock):
    image = torch.rand(1, 3, 8, 8)
    with tico.load(converted(torch.nn.Conv2d(3, 8, 3), image), device="mock") as session:
        reported = session.report()["launches"]
        before = mock.launch_count()
        session(image)
        assert reported == mock.launch_count() - before > 0


def test_state_is_accepted():
    with tico.load(converted(Counter()), device="mock") as session:
        session(X)
        session.reset()
        assert session.report()["transfers"] == 2


def test_indices_are_still_checked():
    indices = torch.tensor([[1, 2]])
    with tico.load(converted(torch.nn.Embedding(10, 8), indices), device="mock") as session:
        assert session(indices).shape == (1, 2, 8)
        with pytest.raises(InputError, match="index 10"):
            session(indices + 8)


def test_two_sessions_share_the_device_across_threads(mlp, mock):
    with tico.load(mlp, device="mock") as first:
        handle = mock.handle
        with tico.load(mlp, device="mock") as second, ThreadPoolExecutor(4) as pool:
            assert {y.shape for y in pool.map(lambda session: session(X), [first, second] * 20)} == {(3, 4)}
        assert mock.handle is handle
        assert first(X).shape == (3, 4)
    assert mock.handle is None


@pytest.mark.parametrize(("raised", "seen"), [(RuntimeError, DeviceError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_the_device_is_closed_after_an_error_or_ctrl_c(mlp, mock, monkeypatch, raised, seen):
    def fail(*args, **kwargs):
        raise raised

    monkeypatch.setattr(mock.ttnn, "sin", fail)
    with pytest.raises(seen), tico.load(mlp, device="mock", fallback=False) as session:
        session(X)
    assert mock.handle is None


def test_the_device_is_closed_when_loading_fails(mlp, mock, monkeypatch):
    monkeypatch.setattr(mock.ttnn, "to_device", None)
    with pytest.raises(DeviceError, match="weights"):
        tico.load(mlp, device="mock")
    assert mock.handle is None


def test_a_forgotten_session_lets_go_of_the_device(mlp, mock):
    tico.load(mlp, device="mock")(X)
    gc.collect()
    assert mock.handle is None


def test_the_placeholder_compiler_is_hidden_from_other_processes(mlp):
    with tico.load(mlp, device="mock"):
        assert not [name for name, value in os.environ.items() if "tico-mock" in value]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"trace": True}, "crashes ttnn's mock"), ({"arch": "blackhole"}, "in another process")],
)
def test_what_the_mock_cannot_do_is_refused(mlp, mock, options, message):
    with pytest.raises(DeviceError, match=message):
        tico.load(mlp, device="mock", **options)
    assert mock.handle is None


@pytest.mark.skipif(card_present(), reason="a card is present")
def test_without_a_card_the_error_says_what_is_needed(mlp):
    with pytest.raises(DeviceError, match=r"No Tenstorrent card.*driver"):
        tico.load(mlp, device="ttnn")


def test_an_untested_ttnn_gets_a_warning(mlp, mock, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9.9")
    monkeypatch.setattr(mock, "ttnn", None)
    monkeypatch.setattr(mock, "ttnn_version", mock.ttnn_version)  # later tests share this device
    with pytest.warns(TicoWarning, match="ttnn 9.9.9 is not tested"):
        tico.load(mlp, device="mock").close()


def test_blackhole_runs_quietly_in_a_process_that_imported_ttnn_first(mlp, tmp_path):
    mlp.save(tmp_path / "mlp.circle")
    script = """
import sys, torch, ttnn, tico
session = tico.load(sys.argv[1], device="mock", arch="blackhole")
print(session(torch.zeros(3, 8)).shape, session.report()["arch"])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "mlp.circle"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "torch.Size([3, 4]) blackhole\n"), done.stderr
    assert "leaked" not in done.stderr


def test_a_short_soak_leaves_memory_flat():
    before, after = soak.soak(*soak.elementwise(), runs=1000)
    assert (after.device_bytes, after.cached_programs) == (before.device_bytes, before.cached_programs)
    assert before.cached_programs > 0
    assert after.host_bytes - before.host_bytes <= soak.HOST_SLACK_BYTES
