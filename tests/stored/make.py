"""Write stored files for the current format version: `python -m tests.stored.make`.

Each NAME.circle has a NAME.safetensors with `input.CALL.PLACE` and PyTorch's `output.CALL.PLACE`, for two calls in a
row. A file that exists is never written again: every later release has to open it as it is.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils._pytree import tree_leaves

import tico
from tests.support import Function
from tico.program import precision
from tico.runtime.circle_model import open_model


def convolution(m, image):
    x = F.max_pool2d(F.relu(m.conv(image)), 3, 2, 1)
    return {"map": F.interpolate(x, scale_factor=2), "scores": x.mean((2, 3)).softmax(-1)}


def attention(m, ids, mask):
    x = m.norm(m.table(ids))[:, None]
    return F.linear(F.silu(F.scaled_dot_product_attention(x, x, x, mask[:, None, None])), m.table.weight)


def state(m, x):
    x.mul_(2)
    return m.total.add_(x) * 3


def cases():
    """Name, module, the arguments of two calls, and dynamic shapes."""
    images = [(torch.randn(1, 3, 8, 8),) for _ in range(2)]
    yield "convolution", Function(convolution, conv=nn.Conv2d(3, 4, 3, 2, 1)), images, None
    tokens = [(torch.randint(20, (2, 5)), torch.arange(5) < torch.tensor([[3], [5]])) for _ in range(2)]
    yield "attention", Function(attention, table=nn.Embedding(20, 8), norm=nn.LayerNorm(8)), tokens, None
    yield "state", Function(state, total=torch.randn(80)), [(torch.randn(80),) for _ in range(2)], None
    halves = [(torch.randn(2, 16).bfloat16(),) for _ in range(2)]
    yield "bfloat16", nn.Linear(16, 16).bfloat16().eval(), halves, None
    sizes = {"args": ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", min=3, max=99)},)}
    module = Function(lambda m, x: m.layer(x[:, 1:]).flatten(1), layer=nn.Linear(4, 3))
    yield "dynamic", module, [(torch.randn(2, 5, 4),), (torch.randn(3, 9, 4),)], sizes
    layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    yield "precision", layers, [(torch.randn(2, 16),) for _ in range(2)], None


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(__file__).with_name("v1")
    folder.mkdir(exist_ok=True)
    for name, module, calls, dynamic_shapes in cases():
        if not (path := folder / f"{name}.circle").exists():
            model = tico.convert(module, calls[0], dynamic_shapes=dynamic_shapes)
            if name == "precision":
                precision.store(open_model(model), {"0": "bfp8", "2": "bfp4"}, min_pcc=0.99)
            model.save(path)
            tensors = {}
            for call, args in enumerate(calls):
                tensors |= {f"input.{call}.{place}": x.clone() for place, x in enumerate(args)}
                results = tree_leaves(module(*args))
                tensors |= {f"output.{call}.{place}": x.detach().contiguous() for place, x in enumerate(results)}
            save_file(tensors, path.with_suffix(".safetensors"))
