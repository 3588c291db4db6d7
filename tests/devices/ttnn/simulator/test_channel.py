"""The simulator's process and its installation. These need no ttsim."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tico
from tests.support import ROOT, Function
from tico.devices.backend import Options
from tico.devices.ttnn.chips.simulator import channel, device, installation
from tico.runtime.session import loaded_model
from tico.support import terminal

X = torch.linspace(-2, 2, 64).reshape(2, 32).bfloat16().float()


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(channel, "_WORKER", "tests.devices.ttnn.simulator.stand_in")
    monkeypatch.setattr(device, "simulator_environment", lambda *_: os.environ)
    monkeypatch.setattr(device, "checked_version", lambda: "0.81.1")


def opened(function, **options):
    return tico.load(tico.convert(Function(function), (X,)), "simulator", fallback=False, **options)


def child_of(session):
    return loaded_model(session).backend.device._channel._child


def test_results_come_back_and_no_tensor_stays_behind(stand_in, monkeypatch, capsys):
    monkeypatch.setattr(terminal.Heartbeat, "_SECONDS_BETWEEN_LINES", 0)
    with opened(lambda x: (-x).abs()) as session:
        for _ in range(3):
            assert torch.equal(session(X), X.abs())
        assert session.report()["host_ops"] == [] and loaded_model(session).backend.device.launch_count() == 0
    assert child_of(session).poll() is not None
    assert "tico: Simulating call 2 of 2, ttnn.abs" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint32, torch.uint16, torch.int32])
def test_tensors_of_every_format_cross(dtype):
    for tensor in (torch.arange(24).reshape(4, 6).to(dtype).mT[1:], torch.tensor(3).to(dtype)):
        arrived = channel.decode(channel.encode(tensor, lambda item: None), None)
        assert arrived.dtype is dtype and torch.equal(arrived.long(), tensor.long())


def test_an_abort_names_the_call_and_its_line(stand_in):
    with opened(lambda x: x.abs().softmax(-1)) as session:
        with pytest.raises(tico.DeviceError, match=r"(?s)lreg_c=5.*in ttnn.softmax\(.*test_channel.py:\d+ .*softmax"):
            session(X)
        with pytest.raises(tico.DeviceError, match="Open the model again"):
            session(X)


def test_a_timeout_ends_the_simulator(stand_in):
    with opened(torch.tanh) as session:
        loaded_model(session).latest_runner()._timeout = 0.2  # as an argument it would also bound the start
        with pytest.raises(tico.DeviceError, match=r"(?s)timed out.*ttnn.tanh"):
            session(X)
        assert child_of(session).poll() is not None


def test_the_simulator_ends_with_a_process_that_is_killed(tmp_path):
    program = f"""
import os, pathlib, signal
from tico.devices.ttnn.chips.simulator import channel
channel._WORKER, kill = "tests.devices.ttnn.simulator.stand_in", lambda: os.kill(os.getpid(), signal.SIGKILL)
ours = channel.Channel(os.environ, pathlib.Path({str(tmp_path)!r}), lambda: None)
ours.request("start")
print(ours._child.pid, flush=True)
ours._waiting = kill
ours.request("call", "ttnn.tanh", (), {{}})
"""
    pid = int(subprocess.run([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE).stdout)
    stat = Path(f"/proc/{pid}/stat")
    subprocess.run(["timeout", "20", "sh", "-c", f"while grep -qs ') [RS]' {stat}; do sleep 0.1; done"], check=True)


@pytest.mark.parametrize(
    ("named", "message"),
    [("", "is not set.*ttsim/releases"), (".", "has no libttsim_bh.so"), ("libttsim_wh.so", "Set it to the folder")],
)
def test_a_missing_library_says_where_to_get_it(tmp_path, monkeypatch, named, message):
    (tmp_path / "libttsim_wh.so").touch()
    monkeypatch.setenv("TT_EXPORT_TTSIM", named and str(tmp_path / named))
    with pytest.raises(tico.DeviceError, match=message):
        installation.find_library(installation.BUILDS["blackhole", 1])


@pytest.mark.ttnn
def test_a_missing_compiler_says_which_one_ttnn_wants(tmp_path, monkeypatch):
    (tmp_path / "libttsim_wh.so").touch()
    monkeypatch.setenv("TT_EXPORT_TTSIM", str(tmp_path))
    monkeypatch.setenv("TT_EXPORT_SFPI", str(tmp_path))
    with pytest.raises(tico.DeviceError, match=r"SFPI 7.89.0 from .*sfpi/releases, and set TT_EXPORT_SFPI"):
        opened(torch.abs)


@pytest.mark.parametrize(
    "options",
    [dict(mesh=(2, 1)), dict(mesh=(1, 4)), dict(mesh=(1, 2), arch="blackhole"), dict(mesh=(1, 2), trace=True)],
)
def test_boards_that_ttsim_lacks_are_refused(tmp_path, options):
    with pytest.raises(tico.InputError, match='device="emulator"'):
        installation.simulator_environment(Options(**options), tmp_path)
