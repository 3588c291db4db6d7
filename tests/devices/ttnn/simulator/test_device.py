"""`device="simulator"` with ttsim itself."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tico
from tests.support import ROOT
from tico.devices.backend import Options
from tico.devices.ttnn.chips.simulator.channel import Channel
from tico.devices.ttnn.chips.simulator.installation import simulator_environment

pytestmark = pytest.mark.simulator
MODEL = """
import torch
from torch import nn

torch.manual_seed(0)
model, example_inputs = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)), (torch.randn(6, 64),)
"""


@pytest.fixture
def exported(tt_export):
    Path("model.py").write_text(MODEL)
    tt_export("model.py", "-o", "model.circle")
    return tt_export


@pytest.mark.parametrize(
    "options", ["", "--arch blackhole", "--trace", "--mesh 1x2", "--mesh 1x2 --parallel tensor"], ids=str
)
def test_a_model_and_each_of_its_calls_are_right(exported, options):
    words = f"--against model.py --device simulator --layers --no-fallback --rel-l2 0.01 {options}".split()
    printed = exported("verify", "model.circle", *words).output
    assert "Matches PyTorch on simulator" in printed and "calls agree with the emulator" in printed


def test_two_chips_are_open_at_once_beside_the_mock():
    module, x = nn.Linear(64, 128).eval(), torch.randn(6, 64)
    model = tico.convert(module, (x,))
    with (
        tico.load(model, "mock"),
        tico.load(model, "simulator", fallback=False) as first,
        tico.load(model, "simulator", fallback=False, arch="blackhole") as second,
    ):
        for session, arch in ((first, "wormhole"), (second, "blackhole")):
            torch.testing.assert_close(session(x), module(x), atol=0.02, rtol=0)
            assert (session.report()["arch"], session.report()["launches"]) == (arch, 1)


def test_the_ttnn_device_runs_on_the_simulator_that_ttnn_is_told_of(exported, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = simulator_environment(Options(), scratch) | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-m", "tico_cli", "verify", "model.circle", "--against", "model.py", "--device", "ttnn"]
    done = subprocess.run([*command, "--layers", "--no-fallback"], env=environment, capture_output=True, text=True)
    assert "Matches PyTorch on ttnn" in done.stdout and "All 2 calls agree" in done.stdout, done.stderr


def test_a_sound_model_gets_no_ticket(exported):
    np.save("x.npy", torch.randn(6, 64).numpy())
    assert (
        "on the simulator. Found no problem"
        in exported("repro", "model.circle", "-i", "x.npy", "--device", "simulator").output
    )


def test_traces_of_several_shapes_outlive_each_other_and_overlap_their_uploads(monkeypatch):
    """Each shape has prepared filters and index tables of its own, which an older trace must not overwrite."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)).eval()
    sizes = ({0: torch.export.Dim("batch", max=8)},)
    model, requests, request = (
        tico.convert(module, (torch.randn(2, 32, 8, 8),), dynamic_shapes=sizes),
        [],
        Channel.request,
    )
    monkeypatch.setattr(Channel, "request", lambda *a, **k: requests.append(a[1]) or request(*a, **k))
    images = [torch.randn(count, 32, 8, 8) for count in (3, 3, 2, 3, 2, 3, 2, 3, 3, 3)]
    with tico.load(model, "simulator", fallback=False, trace=True) as session:
        torch.testing.assert_close([*map(session, images[:7])], [*map(module, images[:7])], atol=0.02, rtol=0)
        assert requests.count("begin_capture") == 2
        torch.testing.assert_close([*session.map(images[5:])], [*map(module, images[5:])], atol=0.02, rtol=0)
    assert (requests.count("begin_capture"), requests.count("write_ahead")) == (3, 4)
