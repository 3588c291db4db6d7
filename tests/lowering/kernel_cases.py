"""Small modules at the limits of ttnn's kernels. The emulator and the simulator both run them against PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf, nan

import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.utils._pytree import tree_leaves

import tico
from tests.lowering.harness import Net

BOUNDS = {"bf16": 0.03, "fp32": 0.004}


@dataclass
class Case:
    make: Callable
    """Gives a module or a function, and then its inputs."""
    precision: str = "bf16"
    bound: float | None = None
    """The relative L2 error of each output, where it is lower than that of the precision."""
    each: bool = False
    """Whether every element is held to the bound, however small it is."""

    def build(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            function, *inputs = self.make()
        module = function if isinstance(function, nn.Module) else Net(lambda _, *args: function(*args))
        return module.eval(), tuple(inputs)

    def check(self, device, arch=None):
        module, inputs = self.build()
        model = tico.convert(module, inputs)
        with tico.load(model, device, arch=arch, precision=self.precision, fallback=False) as session, torch.no_grad():
            results, expected = session(*inputs), module(*inputs)
        bound = BOUNDS[self.precision] if self.bound is None else self.bound
        for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            result, wanted = result.double(), wanted.double()
            whole = torch.zeros_like(wanted, dtype=torch.bool) if self.each else wanted.abs() < 1e30
            torch.testing.assert_close(result[~whole], wanted[~whole], rtol=bound, atol=0, equal_nan=True)
            assert (result - wanted)[whole].norm() <= bound * wanted[whole].norm()


def pooled(channels, side, *window):
    return nn.Sequential(nn.Conv2d(32, channels, 3, padding=1), nn.AvgPool2d(*window)), randn(1, 32, side, side)


def turned(*shape, table):
    def forward(m, x):
        return torch.view_as_real(torch.view_as_complex(x.exp().unflatten(-1, (-1, 2))) * m.turn).flatten(-2)

    return Net(forward, turn=torch.polar(torch.ones(table), 3 * randn(table))), randn(shape)


def spectrum(x, size=64, hop=16):
    return torch.stft(x, size, hop, window=torch.hann_window(size), return_complex=True)


def filtered(x):
    z = spectrum(x, 400, 160)
    return torch.istft(z * z.abs().sigmoid(), 400, 160, window=torch.hann_window(400))


def decoding(size, heads=4, key_heads=2, room=64):
    def step(m, q, k, v, position):
        keys, values = m.k.index_copy_(2, position, k), m.v.index_copy_(2, position, v)
        return F.scaled_dot_product_attention(q, keys, values, (torch.arange(room) <= position)[None], enable_gqa=True)

    caches = {name: randn(1, key_heads, room, size) for name in "kv"}
    return Net(step, **caches), randn(1, heads, 1, size), *randn(2, 1, key_heads, 1, size), tensor([room - 9])


def attending(size, heads=2, length=64):
    return F.scaled_dot_product_attention, *randn(3, 1, heads, length, size)


def long_and_padded(causal, length=736):
    """Just long enough that the mask joins the keys. With `causal`, the second sequence's first queries see no key."""

    def attend(q, k, v, keep):
        past = torch.ones(length, length, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(q, k, v, keep & past if causal else keep)

    keep = torch.stack([torch.arange(length) < 500, torch.arange(length) > 70])
    return attend, *randn(3, 2, 1, length, 32), keep[:, None, None]


def two_masks(q, k, v, pad):
    return ((q @ k.mT / 4).masked_fill(pad, -1e9) + torch.ones(12, 12).triu(1) * -1e9).softmax(-1) @ v


def looked_up(table):
    return Net(lambda m, ids: m.table[ids], table=table), tensor([[0, 1, 2, 3, len(table) - 1, 77]])


def table_with(first, rest):
    rest[: len(first), 0] = tensor(first)
    return rest


def pads(x):
    return [F.pad(x, sides, value=value) for sides in ((1, 0, 2, 0), (0, 3, 0, 40)) for value in (-100.3, -inf, 0)]


def odd_numbers():
    return tensor([[nan, -nan, inf, -inf], [0.0, 1.5, -2.0, 3.0]])


def classified(x):
    return x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num()


def odd_rows():
    x = randn(6, 8)
    x[0, 1], x[1, 2], x[2, 3], x[3, 4], x[3, 5] = nan, inf, -inf, inf, -inf
    return x


def after(layer, x):
    return Net(lambda m, x: classified(m.layer(x)), layer=layer), x


def hidden_rows():
    return randn(3, 2), tensor([[True, True], [False, True], [False, False]])


def choices_by_vectors(x, v):
    by_a_vector = x.where(v > 0, -x), x.masked_fill(v > 0, 3)
    return *by_a_vector, v.where(x > 0, x), x.where(x > 0, v), v.where(x[..., :1] > 0, -v)


def with_vectors(x, v):
    return x + v, v - x, x * v, v / x, x.maximum(v), x > v


def of_a_vector(v):
    """ttnn looks for a height in places, and a tensor of rank 1 has none."""
    moved = torch.cat([v, v[3:]]), F.pad(v, (2, 3)), v.repeat(2), v.flip(0), v.expand(3, -1) * 2, v[v.argmax()]
    return *moved, v.cumsum(0), v.softmax(0), F.layer_norm(v, v.shape), v.abs().sum(), v.amax(), v.sort().values


def every_pair():
    bases = tensor([0, 1, -1, -1.5, 2, 0.5, inf, -inf, 1e25, nan])
    return torch.pow, bases[:, None], tensor([0, -0.0, 1, -1, 2, 3, -2, 0.5, 1e6, 40001, inf, -inf, nan])


def fixed_powers(x):
    return [x**exponent for exponent in (-0.0, 2, 3, -2, 7, 1.5, -0.25)], 2**x


def angles():
    return lambda x: (x.sin(), x.cos()), tensor([0.3, -700.1, 4e4, 1.2e6, -3.7e6, 1e10, -5e20, 3e38, inf])


def tails(x):
    return F.softplus(x), F.softplus(x).log(), F.mish(x), F.logsigmoid(-x)


def near_one(x):
    return (x * x + 1).log(), (1 - x).log(), x.exp() - 1, 1 - (-x).exp()


def small_and_large():
    return tensor([0, 4e-3, -0.02, 0.06, 0.5, 1, -3, -60])


def beyond_one():
    return tensor([-inf, -100, 1, 2, 100, 1e30, inf, nan])


CASES = {
    "average of 256 channels": Case(lambda: pooled(256, 28, 2)),
    "average of 160 channels with padding": Case(lambda: pooled(160, 28, 3, 2, 1)),
    "average of 36 pixels": Case(lambda: pooled(256, 28, 6, 6)),
    "pool of 72 channels": Case(lambda: (nn.AvgPool2d(4, ceil_mode=True), randn(1, 72, 15, 15))),
    "pools of 40 channels in tiles": Case(
        lambda: (nn.Sequential(nn.Tanh(), nn.MaxPool2d(2), nn.AvgPool2d(2)), randn(1, 40, 16, 16))
    ),
    "pool of 800 channels": Case(lambda: (nn.MaxPool2d(2), randn(1, 800, 16, 16))),
    "float32 pads": Case(lambda: (pads, randn(1, 4, 5, 6)), "fp32", 0),
    "int32 pads": Case(
        lambda: (
            lambda x: [F.pad(x, sides, value=n) for sides in ((1, 0), (0, 3)) for n in (7, -7, 2**24 + 1)],
            torch.randint(2**30, (5, 6)),
        ),
        bound=0,
    ),
    "one line of few channels": Case(lambda: (nn.Conv2d(8, 72, (1, 2)), randn(1, 8, 15, 16))),
    "first layer on sound": Case(lambda: (nn.Conv1d(1, 256, 10, 5), randn(1, 1, 400))),
    "one line of tiles": Case(lambda: (nn.Sequential(nn.Tanh(), nn.Conv2d(32, 96, 1, 2)), randn(1, 32, 8, 32))),
    "kernel of 129": Case(lambda: (nn.Conv1d(32, 32, 129), randn(1, 32, 300))),
    "float32 kernel of 65": Case(lambda: (nn.Conv1d(32, 32, 65, 2, 20), randn(1, 32, 200)), "fp32"),
    "depthwise kernel of 71": Case(
        lambda: (nn.Sequential(nn.Conv1d(64, 64, 71, padding=35, groups=64), nn.SiLU()), randn(1, 64, 100))
    ),
    **{f"decoding a head of {n}": Case(lambda n=n: decoding(n)) for n in (96, 160, 192, 224, 256, 288)},
    **{f"attending with heads of {n}": Case(lambda n=n: attending(n)) for n in (160, 224)},
    "a mask in the keys": Case(lambda: long_and_padded(causal=False)),
    "a mask in the keys of causal attention": Case(lambda: long_and_padded(causal=True)),
    "two finite masks": Case(lambda: (two_masks, *randn(3, 1, 4, 12, 16), (torch.arange(12) < 4).view(1, 1, 1, 12))),
    "a float mask that moves whole rows": Case(lambda: (*attending(32, length=12), randn(12, 12) - 1e4)),
    "more causal queries than keys": Case(
        lambda: (partial(F.scaled_dot_product_attention, is_causal=True), randn(1, 2, 40, 32), *randn(2, 1, 2, 5, 32))
    ),
    "a product of coordinates": Case(lambda: (lambda a, b: (a @ b).sin(), randn(20, 3) * 300, randn(3, 4))),
    "softplus tails": Case(lambda: (tails, tensor([-4.5, -5.5, -8.0, -30.0, 2.0])), each=True),
    "logarithms and exponentials near 1": Case(lambda: (near_one, small_and_large()), each=True),
    "float32 logarithms near 1": Case(lambda: (near_one, small_and_large()[2:]), "fp32", each=True),
    "NaN from logarithms near 1": Case(lambda: (lambda x: [classified(y)[:2] for y in near_one(x)], beyond_one())),
    "powers of every pair": Case(every_pair, each=True),
    "fixed powers": Case(lambda: (fixed_powers, tensor([0, 1, -1.5, 3, 2.0**70, inf])), "fp32", 1e-5, each=True),
    "rotary pairs in part of a tile": Case(lambda: turned(1, 2, 6, 8, table=(6, 4))),
    "rotary pairs": Case(lambda: turned(1, 2, 40, 64, table=(40, 32))),
    "rotary pairs in each head": Case(lambda: turned(2, 2, 40, 128, table=(2, 1, 40, 64))),
    "rotary pairs in a long head": Case(lambda: turned(1, 2, 40, 256, table=(40, 128))),
    "spectrum of power": Case(lambda: (lambda x: spectrum(x).abs() ** 2, randn(1, 400)), bound=0.01),
    "spectrum and back": Case(lambda: (filtered, randn(1, 4000)), bound=0.01),
    "spectrum in factors": Case(lambda: (lambda x: torch.fft.rfft(x).real, randn(2, 2048)), bound=0.01),
    "recurrent lstm": Case(lambda: (nn.LSTM(8, 20, bidirectional=True), 3 * randn(3, 2, 8))),
    "recurrent gru": Case(lambda: (nn.GRU(8, 32), 3 * randn(3, 2, 8))),
    "recurrent lstm in float32": Case(lambda: (nn.LSTM(8, 32), 3 * randn(2, 2, 8)), "fp32"),
    "inverse": Case(lambda: (torch.linalg.inv, 3 * torch.eye(3).roll(1, 0) + randn(4, 3, 3) / 2), bound=1e-5),
    "large angles": Case(angles, bound=1e-3, each=True),
    "choices by vectors": Case(lambda: (choices_by_vectors, randn(2, 40, 13), randn(13))),
    "float32 choices by vectors": Case(lambda: (choices_by_vectors, randn(10, 45), randn(45)), "fp32", 0),
    "arithmetic with vectors": Case(lambda: (with_vectors, randn(10, 13).bfloat16().float(), torch.arange(13.0) - 6)),
    "functions of a vector": Case(lambda: (of_a_vector, randn(45).bfloat16().float())),
    "integer mask": Case(lambda: (lambda x, mask: x.where(mask.bool(), 0), randn(4), tensor([1, 0, -300, 2**40]))),
    "integers as weights": Case(lambda: (lambda x, n: x * n.float(), randn(4), tensor([1, 0, -3001, 2**20]))),
    "odd inputs": Case(lambda: (classified, odd_numbers())),
    "guarded division": Case(lambda: (lambda a, b: (a / b).nan_to_num() / 2, tensor([0.0, 1, 1]), tensor([0.0, 2, 0]))),
    "NaN through comparing kernels": Case(
        lambda: (lambda x: [y.isnan() for y in (x.relu(), x.sigmoid(), x.clamp(max=1), x.amin(0))], odd_numbers())
    ),
    "NaN through a linear layer": Case(lambda: after(nn.Sequential(nn.Linear(8, 5), nn.ReLU()), odd_rows())),
    "NaN through bfloat16": Case(lambda: (lambda x: (x.bfloat16() * 2).isnan(), odd_numbers()), "fp32"),
    "guarded hidden rows": Case(
        lambda: (lambda x, hidden: x.masked_fill(hidden, -inf).softmax(-1).nan_to_num(), *hidden_rows())
    ),
    "hidden rows": Case(
        lambda: (lambda x, m: [f(x.masked_fill(m, -inf), -1) for f in (F.softmax, F.log_softmax)], *hidden_rows())
    ),
    "layer norm near 100": Case(lambda: (nn.LayerNorm(256), 100 + randn(40, 256)), "fp32", 1e-4),
    "float32 rms norm": Case(lambda: (nn.RMSNorm(256), randn(40, 256)), "fp32", 1e-5),
    "softmax near 100": Case(lambda: (nn.Softmax(-1), 100 + randn(40, 256)), "fp32", 1e-5),
    "float32 table": Case(lambda: looked_up(table_with([3.4e38, -inf, 1e-20], randn(300, 32))), "fp32", 0),
    "int32 table": Case(
        lambda: looked_up(table_with([-(2**31), 2**31 - 1, -1], torch.randint(-(2**31), 2**31, (300, 32)))), bound=0
    ),
}
