"""Write stored files with the operators and metadata that `make` leaves out: `python -m tests.stored.make_features`.

Each has a NAME.safetensors as there. Those in `calls/` are not called with plain tensors, so each has a test of its
own. A file that exists is never written again.
"""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import tico
from tests.support import Function

Pair = namedtuple("Pair", "low high")


@dataclass
class Scores:
    best: torch.Tensor
    label: str


torch.export.register_dataclass(Scores)


def elementwise(x, y):
    plain = (torch.neg, torch.sign, torch.square, torch.exp, torch.sin, torch.cos, torch.tanh, torch.floor, torch.ceil)
    kinked = (torch.round, F.relu, F.relu6, F.hardtanh, F.elu, F.hardswish, F.leaky_relu, F.gelu, torch.sigmoid)
    positive = [f(x.abs() + 1) for f in (torch.log, torch.sqrt, torch.rsqrt, lambda base: base**y)]
    pairs = [f(x, y) for f in (torch.sub, torch.div, torch.maximum, torch.minimum, torch.atan2)]
    tests = [x == y, x != y, x <= y, x >= y, (x < y) & (x > 0), ~(x < 0) | (y > 0)]
    return torch.stack([f(x) for f in (*plain, *kinked)] + positive + pairs), torch.stack(tests)


def spelled(m, x, places):
    functions = (F.hardsigmoid, F.softplus, torch.erf, torch.expm1, torch.trunc, lambda x: x.abs().log1p())
    return *(f(x) for f in functions), m.norm(x), torch._weight_norm(x, x[:, :1]), x.gather(1, places)


def integers(a, b, small):
    narrow = small.to(torch.int8) + 1, small.to(torch.uint8) * 2, small.to(torch.int16) - 3, small.double() / 3
    return a // b, a % b, a.abs(), a.argmax(1), a @ b.T, small ^ 5, small >> 1, *narrow


def movement(x, rows):
    moved = x.flip(1), x.repeat(2, 1), x[:, ::2], F.pad(x, (1, 2), value=3.0), F.pad(x[None], (2, 1), "reflect")
    indexed = x[rows, rows], x.index_add(0, rows, x[:2]), x.index_copy(0, rows[:1], x[:1] + 1)
    reduced = x.sum(0), x.amax(1), x.amin(1), x.prod(1), (x > 0).any(1), (x > 0).all(1), x.argmin(1), x.cumsum(1)
    return *moved, *indexed, *reduced, *x.topk(2), x.log_softmax(1), x[:1].expand(2, 4)


def windows(m, x):
    pools = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.max_pool2d(x, 2, 1, dilation=2)
    return m.depthwise(x), m.up(x), m.volume(x[:, :, None]), *pools, F.interpolate(x, (7, 9), mode="bilinear")


def sizes(x, y):
    torch._check((x.shape[2] > 10) | (y.shape[0] < 8))
    pooled = F.max_pool2d(x[:, None], (1, 3), (1, 2))
    return (
        pooled,
        x[..., :7],
        x[..., -5:] * 2,
        x.new_ones(torch.sym_min(x.shape[2], y.shape[0] + 3)),
        torch.arange(y.shape[0]) + y,
        x.reshape(2, -1, 3),
    )


class Structures(nn.Module):
    def forward(self, pair, extras, *, scale, mode):
        total = (pair.low + pair.high + extras["list"][0] + extras[7]) * scale
        return OrderedDict(pair=Pair(total, None), scores=Scores(total.amax(), mode), rest=[(total.shape[0] * 2, 1.5)])

    @staticmethod
    def call(low, high, listed, numbered, scale):
        return (Pair(low, high), {"list": [listed], 7: numbered}), {"scale": scale, "mode": "fast"}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(10, 10)
        self.register_buffer("total", torch.randn(10))

    def add(self, x):
        return self.total.add_(self.layer(x)) * 2

    def read(self, x):
        return self.layer(x + self.total)


def cases():
    """Name, module, a function that gives the tensors of a call, and dynamic shapes."""

    def whole(dtype):
        return torch.randint(1, 50, (2, 3), dtype=dtype)

    yield "elementwise", Function(elementwise), lambda call: (torch.randn(5) * 3, torch.randn(5)), None
    module = Function(spelled, norm=nn.RMSNorm(4))
    yield "spelled", module, lambda call: (torch.randn(2, 4), torch.randint(4, (2, 3))), None
    yield "integers", Function(integers), lambda call: (-whole(torch.long), whole(torch.long), whole(torch.int)), None
    yield "movement", Function(movement), lambda call: (torch.randn(3, 4), torch.tensor([2, call])), None
    layers = dict(depthwise=nn.Conv2d(2, 4, 3, 2, 1, groups=2), up=nn.ConvTranspose2d(2, 2, 3, 2, 1, 1))
    module = Function(windows, volume=nn.Conv3d(2, 2, 3, 2, 1), **layers)
    yield "windows", module, lambda call: (torch.randn(1, 2, 6, 6),), None
    shapes = {"args": ({2: Dim.DYNAMIC}, {0: 2 * Dim("half", max=50) + 1})}
    yield "sizes", Function(sizes), lambda call: (torch.randn(1, 2, 9), torch.randn(5 + 2 * call)), shapes


def store(path, model, calls):
    """`calls` has the tensors of each call, and the function that PyTorch runs on them."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    tensors = {}
    for call, (args, function) in enumerate(calls):
        tensors |= {f"input.{call}.{place:02}": x.clone() for place, x in enumerate(args)}
        results = [x for x in tree_leaves(function(*args)) if isinstance(x, torch.Tensor)]
        tensors |= {f"output.{call}.{place:02}": x.detach().contiguous().clone() for place, x in enumerate(results)}
    save_file(tensors, path.with_suffix(".safetensors"))


def store_calls(folder):
    def structured(*tensors):
        args, kwargs = Structures.call(*tensors)
        return Structures()(*args, **kwargs)

    rows = {0: Dim("rows")}
    shapes = dict(pair=Pair(rows, rows), extras={"list": [rows], 7: rows}, scale=None, mode=None)
    calls = [((*torch.randn(4, length), torch.randn(1)), structured) for length in (3, 5)]
    model = tico.convert(
        Structures().eval(), *Structures.call(*(x.clone() for x in calls[0][0])), dynamic_shapes=shapes
    )
    store(folder / "structures.circle", model, calls)

    module, x = Counter().eval(), torch.randn(10)
    model = tico.convert_methods(module, {"add": (x,), "read": (x,)})
    store(folder / "signatures.circle", model, [((torch.randn(10),), f) for f in (module.add, module.read)])

    module = Function(lambda m, x: m.total.add_(x) * 2, total=torch.arange(4.0).half())
    calls = [((torch.randint(9, (4,)).half(),), module) for _ in range(2)]
    store(folder / "halves.tflite", tico.convert(module, calls[0][0]), calls)


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(__file__).with_name("v1")
    for name, module, make, dynamic_shapes in cases():
        model = tico.convert(module, make(0), dynamic_shapes=dynamic_shapes)
        store(folder / f"{name}.circle", model, [(make(call), module) for call in range(2)])
    store_calls(folder / "calls")
