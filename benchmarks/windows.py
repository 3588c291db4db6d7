"""Random chains of convolutions and pools, of all sizes, on the mock: does the real ttnn take what lowering planned?

    python -m benchmarks.windows [--count 200] [--first 0] [--arch blackhole] [--precision fp32] [--large]

Lowering only estimates how ttnn shards and how much L1 that takes. This is what holds the estimates to ttnn.
"""

import argparse
import random
import sys

import torch

from tico.devices.backend import Options
from tico.devices.ttnn.backend import MockBackend
from tico.errors import TicoError
from tico.ir import Builder, DType, Graph, Model, Value, graph_text, ops

CHANNELS = (1, 3, 8, 16, 24, 32, 40, 64, 96, 128, 144, 256, 320, 512, 672, 1024, 1280, 2048)
SIDES = (1, 4, 7, 8, 13, 14, 17, 28, 32, 35, 56, 64, 75, 112, 128, 224, 300)
MOST_ELEMENTS = 12_000_000
MOST_WEIGHTS = 10_000_000


def window(rng, x, largest):
    """A kernel, a stride and a padding that fit `x`."""
    size, step = rng.choice([n for n in (1, 1, 2, 3, 3, 3, 5, 7) if n <= largest]), rng.choice((1, 1, 1, 2))
    kernel = tuple(min(size, side) for side in x.shape[1:3])
    is_same = rng.random() < 0.8
    return kernel, (step, step), tuple(((n - 1) // 2 * is_same,) * 2 for n in kernel)


def convolution(rng, g, x):
    kernel, stride, padding = window(rng, x, 7)
    channels, taps = x.shape[3], kernel[0] * kernel[1]
    options = {"stride": stride, "padding": padding, "activation": rng.choice(("NONE", "RELU"))}
    if rng.random() < 0.25:
        weight, bias = g.tensor(torch.zeros(1, *kernel, channels)), g.tensor(torch.zeros(channels))
        return g.op(ops.DEPTHWISE_CONV_2D, x, weight, bias, **options)
    most = min(MOST_ELEMENTS * channels // x.numel, MOST_WEIGHTS // (channels * taps))
    outputs = rng.choice([n for n in CHANNELS if n <= max(most, 1)])
    groups = rng.choice([n for n in (1, 1, 1, 1, 2, 8) if channels % n == outputs % n == 0])
    weight, bias = g.tensor(torch.zeros(outputs, *kernel, channels // groups)), g.tensor(torch.zeros(outputs))
    return g.op(ops.CONV_2D, x, weight, bias, **options)


def pool(rng, g, x):
    kernel, stride, padding = window(rng, x, 5)
    return g.op(rng.choice((ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D)), x, kernel=kernel, stride=stride, padding=padding)


def residual(rng, g, x):
    channels = x.shape[3]
    size = 3 if channels <= 512 and rng.random() < 0.5 else 1
    weight, bias = g.tensor(torch.zeros(channels, size, size, channels)), g.tensor(torch.zeros(channels))
    return g.add(g.op(ops.CONV_2D, x, weight, bias, padding=((size // 2,) * 2,) * 2), x)


def activation(rng, g, x):
    return g.op(rng.choice((ops.SILU, ops.HARD_SWISH, ops.GELU)), x)


def large(seed):
    """One convolution or pool of a large batch, of a large image, or with a wide window."""
    rng, g = random.Random(seed), Builder()
    while True:
        side, batch = rng.choice((*SIDES, 512, 1024)), rng.choice((1, 1, 1, 4, 32, 100, 256, 1000))
        image = rng.choice([(side, side)] * 4 + [(side, 2 * side), (1, side * 200)])
        x = Value((batch, *image, rng.choice(CHANNELS)), DType.FLOAT32, name="x")
        if MOST_ELEMENTS // 4 < x.numel // x.shape[3] * max(x.shape[3], 32) <= 6 * MOST_ELEMENTS:
            break
    gap, step, channels = rng.choice((1, 1, 1, 2, 6, 18, 36)), rng.choice((1, 1, 2)), x.shape[3]
    size = rng.choice((3, 3, 3, 5, 7) if gap == 1 and channels < 1024 else (3,))
    kernel = tuple(size if side > 1 else 1 for side in image)
    if rng.random() < 0.25:
        kernel = tuple(rng.choice((n, min(side, 4 * n + 1) | 1)) for n, side in zip(kernel, image))
        options = {"kernel": kernel, "stride": (step, step), "padding": tuple((n // 2,) * 2 for n in kernel)}
        return Graph([x], g.nodes, [g.op(rng.choice((ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D)), x, **options)])
    options = {"stride": (step, step), "dilation": (gap, gap), "padding": tuple((n // 2 * gap,) * 2 for n in kernel)}
    is_depthwise = rng.random() < 0.25
    outputs = channels if is_depthwise else rng.choice([n for n in CHANNELS if n <= min(max(2 * channels, 64), 512)])
    weight = torch.zeros(1 if is_depthwise else outputs, *kernel, channels)
    op = ops.DEPTHWISE_CONV_2D if is_depthwise else ops.CONV_2D
    return Graph([x], g.nodes, [g.op(op, x, g.tensor(weight), g.tensor(torch.zeros(outputs)), **options)])


def chain(seed):
    rng, g = random.Random(seed), Builder()
    while True:
        side = rng.choice(SIDES)
        image = rng.choice([(side, side)] * 4 + [(side, rng.choice(SIDES)), (1, side * 20)])
        first = x = Value((rng.choice((1, 1, 1, 2, 8)), *image, rng.choice(CHANNELS)), DType.FLOAT32, name="x")
        if x.numel <= MOST_ELEMENTS:
            break
    for _ in range(4):
        x = rng.choice((convolution, convolution, convolution, pool, residual, activation))(rng, g, x)
    return Graph([first], g.nodes, [x])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    parser.add_argument("--arch", default="wormhole")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--large", action="store_true", help="single windows that have to be split, not chains")
    args = parser.parse_args()
    options = Options(precision=args.precision, arch=args.arch, fallback=False)
    seeds = args.seeds or range(args.first, args.first + args.count)
    device = MockBackend(Model({}), options)  # keeps the mock open between chains
    refused = 0
    for seed in seeds:
        graph, backend = (large if args.large else chain)(seed), MockBackend(Model({}), options)
        try:
            backend.prepare(graph.copy())([torch.zeros(graph.inputs[0].shape)])
        except TicoError as error:
            refused += 1
            print(f"seed {seed}:\n{graph_text(graph)}\n{error}\n", flush=True)
        backend.close()
    device.close()
    print(f"{len(seeds) - refused} of {len(seeds)} chains ran on the {args.arch} mock with no host operator.")
    return int(refused > 0)


if __name__ == "__main__":
    sys.exit(main())
