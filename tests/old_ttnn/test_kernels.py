"""An emitted script, and small models through `device="ttnn"` with TT_METAL_SIMULATOR, against PyTorch."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tico.jobs.emit import emit_file

pytestmark = pytest.mark.skipif(
    not os.environ.get("TT_METAL_SIMULATOR"), reason="needs the old ttnn: run `python -m tests.old_ttnn`"
)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def randn(*shape):
    """Numbers that bfloat16 holds, so that moving them must be exact."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().float()


def on_simulator(module, *args):
    model = tico.convert(module.eval(), args)
    with tico.load(model, device="ttnn", fallback=False) as session:
        result = session(*args)
        report = session.report()
    assert report["host_ops"] == []
    assert report["calls"] > 0
    assert report["launches"] > 0
    with torch.no_grad():
        return result, module(*args)


def test_an_emitted_script_gives_the_right_numbers(tmp_path):
    """It comes first, so that this process has not started a simulator of its own yet."""
    module, x = nn.Sequential(nn.Linear(20, 24), nn.ReLU(), nn.Linear(24, 10)).eval(), randn(4, 20)
    tico.convert(module, (x,)).save(tmp_path / "model.circle")
    torch.save({"input": x}, tmp_path / "in.pt")
    emit_file(str(tmp_path / "model.circle"), str(tmp_path), ttnn_version=importlib.metadata.version("ttnn"))
    # The simulator's socket is named by this variable, and this process needs its own later.
    environment = os.environ | {"NNG_SOCKET_NAME": f"emitted{os.getpid()}"}
    subprocess.run([sys.executable, "ttnn_model.py", "in.pt", "out.pt"], cwd=tmp_path, env=environment, check=True)
    (actual,) = torch.load(tmp_path / "out.pt", weights_only=True).values()
    assert (actual - module(x)).abs().max() <= 0.02 * module(x).abs().max()


MOVES = {
    "select": (lambda x: x[:, -1], [(2, 3, 8)]),
    "concat": (lambda x, y: torch.cat([x, y], -1), [(4, 6), (4, 10)]),
    "upsample": (lambda x: F.interpolate(x, scale_factor=(2, 3)), [(1, 3, 4, 4)]),
}


@pytest.mark.parametrize("name", MOVES)
def test_moving_elements_is_exact(name):
    function, shapes = MOVES[name]
    actual, expected = on_simulator(Function(function), *(randn(*shape) for shape in shapes))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_network_is_right_to_bfloat16():
    actual, expected = on_simulator(nn.Sequential(nn.Linear(20, 24), nn.ReLU(), nn.Linear(24, 10)), randn(4, 20))
    assert (actual - expected).abs().max() <= 0.02 * expected.abs().max()
