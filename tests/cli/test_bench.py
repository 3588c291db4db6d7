"""`tt-export run --bench`. Its clock is one that the test winds."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import tico
from tests.devices.models import Counter, Mlp, X, converted
from tests.support import Function
from tico.devices.ttnn.emulator import Emulator
from tico.jobs import bench
from tico_cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(model, line, command="run", status=0):
    model.save("m.circle")
    result = CliRunner().invoke(main, [command, "m.circle", *line.split()])
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("options", ["--device cpu", "--device emulator --precision fp32 --trace"])
def test_the_saved_outputs_are_those_of_a_first_run(options):
    np.save("x.npy", X)
    text = printed(converted(Counter()), f"x.npy -o y.npy --bench 4 {options}")
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), Counter()(X))
    assert f"Timed 4 runs on {options.split()[1]}" in text and "made up" not in text


def test_the_figures_leave_the_warm_up_out(monkeypatch):
    ticks = accumulate(step for seconds in (9, 9, 9, 0.002, 0.007, 0.001) for step in (1, seconds))
    monkeypatch.setattr(bench, "perf_counter", ticks.__next__)
    text = printed(converted(Mlp()), "--bench 3 --device cpu")
    assert "median 2.000 ms, from 1.000 ms to 7.000 ms" in text and "300.0 runs/s; 900.0 samples/s" in text


def test_a_traced_mesh_replays_every_timed_run(monkeypatch):
    replays, replay = [], Emulator.replay
    monkeypatch.setattr(Emulator, "replay", lambda *args: replays.append(replay(*args)))
    text = printed(converted(Mlp()), "--bench 5 --device emulator --trace --mesh 1x2")
    assert len(replays) >= 5 and "1x2 chips, data parallel, traced" in text and "nothing of a card" in text


def test_made_up_inputs_are_valid_and_the_same_each_time():
    one_row = nn.Embedding(1, 4)
    text = printed(converted(one_row, torch.zeros(2, dtype=torch.int64)), "--bench 1 --device emulator -o y.npy")
    assert "made up" in text
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), one_row.weight.bfloat16().float().expand(2, 4))
    for name in "ab":
        printed(converted(Mlp()), f"--bench 1 --device cpu -o {name}.npy")
    assert np.array_equal(np.load("a.npy"), np.load("b.npy"))


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.view(x.shape[0], -1, 7).sum(1), "[32, 35]"),
        pytest.param(
            lambda x: nn.functional.max_pool2d(x[None], 50),
            "[100, 100]",
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.10 assumes a size above 100"),
        ),
        (lambda x: -x if x.numel() > 40_000 else x, "[201, 201]"),
    ],
)
def test_made_up_sizes_meet_what_the_capture_assumed(function, sizes):
    shapes = {"args": (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)}
    model = tico.convert(Function(function), (torch.ones(210, 224),), dynamic_shapes=shapes)
    assert f"args_0: float32{sizes}" in printed(model, "--bench 1 --device cpu")
    printed(model, "--program", "inspect")


def test_bad_usage_is_refused():
    model = converted(Mlp())
    assert "--bench" in printed(model, "--bench 0", status=2)
    assert "Pass each as" in printed(model, "--device cpu", status=2)


@pytest.mark.ttnn
def test_the_mock_says_what_its_figures_are():
    model = converted(Mlp())
    assert "host time only" in printed(model, "--bench 2 --device mock")
    checked = printed(model, "", "check")
    assert "Estimate, not a measurement" in checked and " at models.py:" in checked and "limited by" in checked
