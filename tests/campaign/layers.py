"""Random small models, by family. The sizes lie on both sides of the limits that the `path` traits name.

A family takes a `random.Random` and returns a module and its inputs. torch's own generator has been seeded too.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.lowering import kernel_cases
from tests.lowering.place.blocks import Bottleneck, Stack
from tests.support import Function

FAMILIES = {}
ANY, NO_BLOCK_FLOATS = ("bf16", "bf16", "bf16", "fp32", "bf16", "bfp8", "bf16", "fp32"), ("bf16", "bf16", "fp32")
BOTH = ("bf16", "fast")


def family(count, precisions=NO_BLOCK_FLOATS):
    """`count` is how many cases of it a campaign of the default size has for each chip."""

    def register(build):
        FAMILIES[build.__name__] = build, count, precisions
        return build

    return register


def randn(*shape):
    """Numbers that bfloat16 holds, so that what is compared or sorted has one right answer."""
    return torch.randn(shape).bfloat16().float()


def _activation(pick):
    return pick.choice([nn.Identity, nn.Identity, nn.ReLU, nn.ReLU, nn.GELU, nn.SiLU, nn.ReLU6, nn.Tanh])()


def _shape(pick, most=40_000):
    while True:
        shape = [pick.choice([1, 2, 3, 7, 32, 33, 64, 100]) for _ in range(pick.choice([2, 3, 3, 4, 4, 5]))]
        if 4 < math.prod(shape) <= most and math.prod(shape[:-2]) <= 100:
            return shape


@family(10, ANY)
def linear(pick):
    rows, inner, columns = pick.choice(
        [(1, 40, 10), (1, 768, 1000), (32, 64, 64), (50, 200, 90), (128, 96, 384), (64, 128, 1100), (1100, 96, 64),
         (700, 32, 7), (7, 2100, 40), (300, 300, 300)]
    )  # fmt: skip
    layer = nn.Linear(inner, columns, bias=pick.random() < 0.7)
    return nn.Sequential(layer, _activation(pick)), [randn(pick.choice([1, 1, 2]), rows, inner)]


@family(3, ("fast",))
def fast_linear(pick):
    rows, inner = pick.choice([(40, 64), (1, 512), (200, 128)])
    layers = nn.Linear(inner, 4 * inner), nn.GELU(pick.choice(["none", "tanh"])), nn.Linear(4 * inner, inner)
    return nn.Sequential(nn.LayerNorm(inner), *layers), [randn(rows, inner) * 2]


@family(1, ("fast",))
def fast_convolution(pick):
    return nn.Sequential(nn.Conv2d(128, 128, 3), nn.GELU()), [randn(1, 128, 10, 10) * 3]


@family(2, ("bfp4",))
def bfp4_linear(pick):
    rows, inner = pick.choice([(1, 512), (32, 256), (200, 128)])
    return nn.Linear(inner, 1024, bias=pick.random() < 0.5), [randn(rows, inner)]


@family(2, ("bf16",))
def stem(pick):
    """These have enough pixels to be folded on the host."""
    kernel, stride = pick.choice([(7, 2), (3, 2), (3, 1), (5, 1)])
    return nn.Sequential(nn.Conv2d(3, 32, kernel, stride, kernel // 2), nn.ReLU()), [randn(2, 3, 48, 64)]


@family(3)
def product(pick):
    batch, (rows, inner, columns) = pick.choice([(1,), (3,), (2, 4)]), pick.choices([5, 32, 64, 70, 160], k=3)
    if pick.random() < 0.5:
        return Function(lambda a, b: a @ b.mT), [randn(*batch, rows, inner), randn(*batch, columns, inner)]
    return Function(torch.matmul), [randn(*batch, rows, inner), randn(*batch, inner, columns)]


@family(8)
def norm(pick):
    width = pick.choice([20, 64, 100, 160, 224, 768, 2048, 2080, 4096, 9000])
    layer = pick.choice([nn.LayerNorm, nn.LayerNorm, nn.RMSNorm])(width, 1e-5, pick.random() < 0.85)
    for vector in layer.parameters():
        nn.init.uniform_(vector, 0.5, 1.5)
    x = randn(pick.choice([1, 33]), width) + pick.choice([0, 3])
    if pick.random() < 0.4:
        return Function(lambda m, x, y: m.layer(x + y), layer=layer), [x, randn(*x.shape)]
    return layer, [x]


@family(4)
def softmax(pick):
    width = pick.choice([10, 64, 160, 197, 1024, 2048, 2100, 12_000])
    function = pick.choice([F.softmax, F.softmax, F.log_softmax])
    return Function(lambda x: function(x, -1)), [randn(pick.choice([1, 2]), pick.choice([1, 33]), width) * 2]


@family(7, ("bf16",) * 8 + ("fp32",))
def attention(pick):
    size, (heads, key_heads) = pick.choice([20, 32, 64, 64, 96, 128, 160, 256]), pick.choice([(2, 2), (4, 1)])
    keys = pick.choice([7, 32, 50, 64, 128, 197, 256, 512] if size <= 64 else [32, 50, 128])
    style = pick.choice(["plain", "causal", "padding", "bias"])
    queries = keys if style == "causal" else min(pick.choice([1, keys, keys]), 128)
    masks = {"padding": [(torch.arange(keys) < keys - 3).view(1, 1, 1, -1)], "bias": [randn(1, heads, queries, keys)]}

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=style == "causal", enable_gqa=True)

    k, v = randn(2, 1, key_heads, keys, size)
    return Function(attend), [randn(1, heads, queries, size), k.clone(), v.clone(), *masks.get(style, [])]


@family(3, ("bf16",))
def decoding(pick):
    heads, key_heads = pick.choice([(2, 2), (9, 3), (16, 4), (20, 4), (32, 8), (40, 8)])
    module, *inputs = kernel_cases.decoding(
        pick.choice([32, 64, 64, 128]), heads, key_heads, pick.choice([32, 256, 384])
    )
    return module, [x.clone() for x in inputs]


def _encoder(kind, batch, length):
    options = {"norm_first": kind != "bert", "causal": kind == "llama", "gated": kind == "llama"}
    keep = [torch.arange(length) < torch.randint(1, length + 1, (batch, 1))] * (kind == "bert")
    return Stack(1, 2, 64, 352, **options), [randn(batch, length, 128), *keep]


@family(2, BOTH)
def bert_layer(pick):
    """These have products large enough to be placed, and lengths that their chunks of attention may not divide."""
    return _encoder("bert", *pick.choice([(3, 70), (2, 160), (1, 384), (8, 33)]))


@family(2, BOTH)
def vit_layer(pick):
    return _encoder("vit", *pick.choice([(1, 197), (2, 257), (12, 130), (1, 577)]))


@family(2, BOTH)
def llama_layer(pick):
    return _encoder("llama", *pick.choice([(1, 300), (2, 100), (12, 160)]))


@family(2, BOTH)
def residual_block(pick):
    channels, side = pick.choice([(256, 14), (512, 12)])
    return Bottleneck(channels, channels // 2, pick.choice([1, 2])), [randn(2, channels, side, side)]


@family(9, ANY)
def convolution(pick):
    while True:
        channels, outputs = pick.choice([3, 16, 24, 64, 128, 160, 288]), pick.choice([8, 32, 64, 144, 272])
        side, kernel = pick.choice([7, 14, 20, 28, 56]), pick.choice([1, 3, 3, 3, 5, 7])
        stride, dilation, groups = pick.choice([1, 1, 2]), pick.choice([1, 1, 1, 2]), pick.choice([1, 1, 1, 4, 0])
        groups, outputs = (groups, outputs) if groups else (channels, channels)
        if channels % groups == 0 and max(channels, 32) * max(outputs, 32) * (side // stride * kernel) ** 2 < 1.2e8:
            break
    layers = [
        nn.Conv2d(channels, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups),
        _activation(pick),
    ]
    if pick.random() < 0.25:  # one that finds its input sharded
        layers.append(nn.Conv2d(outputs, 32, 1))
    return nn.Sequential(*layers), [randn(pick.choice([1, 1, 2]), channels, side, side)]


@family(4)
def convolution_1d(pick):
    channels, kernel = pick.choice([(1, 10), (32, 3), (32, 31), (32, 128), (32, 129), (64, 65), (160, 4), (16, 300)])
    groups, outputs = pick.choice([(1, 32), (1, 96), (channels, channels)])
    layer = nn.Conv1d(channels, outputs, kernel, pick.choice([1, 1, 2]), pick.choice([0, kernel // 2]), groups=groups)
    return layer, [randn(1, channels, kernel + pick.choice([60, 300]))]


@family(1)
def other_convolutions(pick):
    if pick.random() < 0.3:
        return nn.Conv3d(4, 8, 3, padding=1), [randn(1, 4, 4, 8, 8)]
    kernel, stride = pick.choice([(2, 2), (3, 2), (4, 2), (3, 1)])
    return nn.ConvTranspose2d(16, pick.choice([3, 32]), kernel, stride, kernel // 3), [randn(1, 16, 9, 9)]


@family(9, ("bf16",) * 10 + ("fp32",))
def pool(pick):
    channels, side = pick.choice([(3, 20), (32, 28), (72, 15), (128, 56), (160, 56), (256, 56), (288, 28), (1100, 8)])
    kernel, stride = pick.choice([(2, 2), (2, 2), (3, 2), (3, 1), (4, 4), (5, 3), (6, 2), (7, 7)])
    options = dict(padding=pick.choice([0, kernel // 2]), ceil_mode=pick.random() < 0.25)
    layers = [nn.MaxPool2d(kernel, stride, **options)]
    if pick.random() < 0.6:
        layers = [nn.AvgPool2d(kernel, stride, count_include_pad=pick.random() < 0.5, **options)]
    if channels <= 288 and pick.random() < 0.4:  # a pool keeps the shards of the convolution before it
        return nn.Sequential(nn.Conv2d(8, channels, (1, 2)), *layers), [randn(1, 8, side, side + 1)]
    return nn.Sequential(*layers), [randn(1, channels, side, side)]


@family(2)
def resize(pick):
    mode, scale = pick.choice([("nearest", 2), ("nearest", 3), ("nearest", 1.5), ("bilinear", 2)])
    return nn.Upsample(scale_factor=scale, mode=mode), [randn(1, pick.choice([3, 32, 40]), 6, 10)]


@family(7)
def reduction(pick):
    shape = pick.choice([_shape(pick), _shape(pick), [3, 5000], [3000, 40]])
    dims = pick.sample(range(len(shape)), pick.choice([1, 1, 2]))
    function = pick.choice([torch.sum, torch.mean, torch.amax, torch.amin])
    x = (randn(*shape) * 4 + 1).round() / 4
    return Function(lambda x: function(x, dims)), [
        (x * 1000).int() if function is torch.sum and pick.random() < 0.3 else x
    ]


@family(5)
def ordering(pick):
    function, width = pick.choice(
        [(lambda x: x.cumsum(-1), 300), (lambda x: x.cumsum(0), 40), (lambda x: (x > 0).cumsum(-1), 70),
         (lambda x: x.argmax(-1), 10), (lambda x: x.argmax(-1), 5000), (lambda x: x.argmin(0), 33),
         (lambda x: x.topk(5).values, 100), (lambda x: x.sort(stable=True), 2048), (lambda x: x.topk(3).values, 2100)]
    )  # fmt: skip
    return Function(function), [randn(pick.choice([1, 5]), width)]


@family(4)
def lookup(pick):
    size, width, count = pick.choice([50, 1900, 2000]), pick.choice([5, 64, 200]), pick.choice([1, 32, 45])
    if pick.random() < 0.5:
        return nn.Embedding(size, width), [torch.randint(size, (pick.choice([1, 2]), count))]
    if pick.random() < 0.6:
        return Function(lambda x, i: x.gather(1, i)), [randn(3, size), torch.randint(size, (3, count))]
    return Function(lambda x, i, y: x.index_add(0, i, y)), [
        randn(50, width),
        torch.randint(50, (count,)),
        randn(count, width),
    ]


def _move(pick, shape):
    axis, rank = pick.randrange(len(shape)), len(shape)
    order, start = pick.sample(range(rank), rank), pick.randrange(shape[axis])
    sides, value = [pick.choice([0, 0, 1, 30]) for _ in range(4)], pick.choice([0, 0, 1, -100.5])
    counts, step = [pick.choice([1, 1, 2]) for _ in shape], pick.choice([1, 1, 2])
    moves = [
        lambda x: x.permute(order),
        lambda x: x.permute(order),
        lambda x: x.mT,
        lambda x: x.reshape(shape[::-1]),
        lambda x: x.flatten(-2),
        lambda x: torch.cat([x, x.narrow(axis, 0, 1)], axis),
        lambda x: torch.cat([x, x], axis),
        lambda x: x[(slice(None),) * axis + (slice(start, None, step),)],
        lambda x: x[..., :1],
        lambda x: x.repeat(counts),
        lambda x: F.pad(x, sides, value=value),
        lambda x: x.flip(axis),
        lambda x: x.narrow(axis, 0, 1).expand(shape),
    ]
    return pick.choice(moves)


@family(20)
def movement(pick):
    """An elementwise call before or after the move puts it in tiles."""
    shape = pick.choice([_shape(pick)] * 5 + [[2, 3, pick.choice([1024, 1100, 5000])]])
    move, x = _move(pick, shape), randn(*shape)
    is_integer, is_tiled = pick.random() < 0.15, pick.random() < 0.6
    return Function(lambda x: -move(-x) if is_tiled else move(x)), [(x * 2**24).int() if is_integer else x]


@family(70)
def broadcasting(pick):
    shape = _shape(pick)
    other = [pick.choice([1, size]) for size in shape][pick.choice([0, 0, 1]) :]
    function = pick.choice(
        [torch.add, torch.add, torch.sub, torch.mul, torch.mul, torch.maximum, torch.lt, torch.eq,
         lambda a, b: a / (b * b + 1), lambda a, b: torch.where(a > 0, a, b), lambda a, b: a.masked_fill(b > 0, -3)]
    )  # fmt: skip
    operands = [randn(*shape), randn(*other)][:: pick.choice([1, 1, 1, -1])]
    return Function(function), [(x * 100).int() for x in operands] if pick.random() < 0.15 else operands


@family(110)
def activation(pick):
    function = pick.choice(
        [F.relu, F.gelu, F.silu, F.tanh, F.sigmoid, F.hardswish, F.hardsigmoid, F.elu, F.leaky_relu, F.softplus, F.mish,
         F.logsigmoid, torch.exp, torch.sin, torch.cos, torch.erf, torch.floor, lambda x: F.gelu(x, approximate="tanh"),
         lambda x: x.abs().sqrt(), lambda x: (x * x + 1).rsqrt(), lambda x: (x * x + 1).log(), lambda x: x**3]
    )  # fmt: skip
    return Function(function), [randn(*_shape(pick)) * pick.choice([0.125, 1, 4])]
