"""Operators at their usual size and at ten times that, on the mock: `python -m benchmarks.sizes [NAME ...]`.

Time is the processor time to open the model and run it once, and memory is the peak that this adds to the process.
It exits with 1 if ttnn refuses a call, an operator stays on the host, or time or memory grows faster than the tensors.
`--shapes 1000` instead sends that many shapes through one session.
"""

import argparse
import gc
import sys
import time
from contextlib import closing
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn, ones, zeros

import tico
from benchmarks.performance.contestants import forget_peak, memory
from tests.support import Function
from tico.devices.ttnn.chips.mock import open_mock
from tico.support.heap import trim_heap

SCALE = 10
NOISE_SECONDS, NOISE_BYTES = 0.1, 16 << 20
"""A smaller figure at the usual size counts as this much."""
FLAT = 0.1
"""The MB that a shape may add once the caches are full. ttnn alone keeps about 1.5."""


def ids(*shape):
    return zeros(shape, dtype=torch.int64)


def masked(q, keep):
    return F.scaled_dot_product_attention(q, q, q, keep[:, None, None])


def causal(q):
    return F.scaled_dot_product_attention(q, q, q, is_causal=True)


def sampled(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


FAMILIES = {
    "convolution, batch": lambda n: (nn.Conv2d(512, 512, 3, 1, 1), zeros(32 * n, 512, 7, 7)),
    "convolution, boxes": lambda n: (nn.Conv2d(256, 256, 3, 1, 1), zeros(100 * n, 256, 14, 14)),
    "convolution, image": lambda n: (nn.Conv2d(3, 64, 7, 2, 3), zeros(1, 3, 224 * n, 224)),
    "convolution, dilated": lambda n: (nn.Conv2d(512, 256, 3, 1, 12, 12), zeros(1, 512, 32 * n, 64)),
    "convolution, sound": lambda n: (nn.Conv1d(1, 512, 10, 5), zeros(1, 1, 16_000 * n)),
    "pool, batch": lambda n: (nn.MaxPool2d(3, 2, 1), zeros(8 * n, 64, 112, 112)),
    "pool, image": lambda n: (nn.AvgPool2d(2), zeros(1, 64, 224 * n, 224)),
    "lookup, tokens": lambda n: (nn.Embedding(1000, 256), ids(8, 512 * n)),
    "lookup, pixels": lambda n: (nn.Embedding(21, 3), ids(1, 256 * n, 256)),
    "lookup, grid_sample": lambda n: (Function(sampled), zeros(1, 3, 128 * n, 128), zeros(1, 128 * n, 128, 2)),
    "slice, sound": lambda n: (Function(lambda x: x[..., 1:] - 0.97 * x[..., :-1]), zeros(1, 160_000 * n)),
    "slice, strided": lambda n: (Function(lambda x: x[..., ::2] + 1), zeros(2, 160_000 * n)),
    "attention, causal": lambda n: (Function(causal), zeros(1, 8, 2048 * n, 64)),
    "attention, padded": lambda n: (Function(masked), zeros(4, 8, 512 * n, 64), ones(4, 512 * n, dtype=torch.bool)),
}


class Cost(NamedTuple):
    launches: int
    seconds: float
    host_bytes: int


def cost(name, scale, arch):
    module, *inputs = FAMILIES[name](scale)
    model = tico.convert(module.eval(), tuple(inputs))
    gc.collect()
    trim_heap()
    forget_peak()
    seconds, before = time.process_time(), memory("VmRSS")
    with tico.load(model, "mock", arch=arch, fallback=False) as session:
        session(*inputs)
        return Cost(session.report()["launches"], time.process_time() - seconds, memory("VmHWM") - before)


def grows_with_its_tensors(name, arch):
    try:
        usual, large = (cost(name, scale, arch) for scale in (1, SCALE))
    except tico.TicoError as error:
        print(f"| {name} | refused: {error} | | |", flush=True)
        return False
    slower = large.seconds / max(usual.seconds, NOISE_SECONDS)
    larger = large.host_bytes / max(usual.host_bytes, NOISE_BYTES)
    print(f"| {name} | {usual.launches}, {large.launches} | {slower:.1f} | {larger:.1f} |", flush=True)
    return max(slower, larger) <= SCALE


def stays_flat(count, arch):
    layers = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).eval()
    model = tico.convert(layers, (zeros(8, 64),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    megabytes = {}
    with tico.load(model, "mock", arch=arch, fallback=False) as session:
        for rows in range(1, count + 1):
            session(zeros(rows, 64))
            if rows % (count // 10) == 0:
                megabytes[rows] = memory("VmRSS") / 1e6
                print(f"{rows} shapes: {megabytes[rows]:.0f} MB", flush=True)
    # The cache fills and is emptied in turns, so peaks are compared.
    early, late = (max(list(megabytes.values())[half]) for half in (slice(5), slice(5, None)))
    return (late - early) / (count / 2) <= FLAT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the rows that start so, as 'pool'")
    parser.add_argument("--arch", default="wormhole")
    parser.add_argument("--shapes", type=int)
    options = parser.parse_args()
    with closing(open_mock(options.arch)):  # stays open between the models
        if options.shapes:
            return not stays_flat(options.shapes, options.arch)
        print("| Family | Launches | Time, times the usual | Memory, times the usual |\n|---|---|---|---|")
        names = [name for name in FAMILIES if name.startswith(tuple(options.names or [""]))]
        return sum(not grows_with_its_tensors(name, options.arch) for name in names) > 0


if __name__ == "__main__":
    sys.exit(main())
