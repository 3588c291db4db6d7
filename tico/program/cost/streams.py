"""The work of a launch that streams its tensors through the cores once: every kernel but the matrix products."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from tico.program.cost.rates import Work
from tico.program.specs import DRAM, L1, TILE, TILE_SIZE, Spec
from tico.program.target import Target

TILE_ELEMENTS = TILE_SIZE * TILE_SIZE
BY_ROWS = ("norm", "softmax")
"""A core takes whole rows of tiles in these kernels, so a short tensor keeps few cores busy."""


def tiles_in(x: Spec) -> int:
    return math.ceil(math.prod(x.padded_shape) / TILE_ELEMENTS)


def pages_in(x: Spec) -> int:
    """A page is a tile, or a row in row-major layout. Each takes a transfer of its own."""
    return tiles_in(x) if x.layout is TILE else math.prod(x.padded_shape[:-1])


def dram_cycles(count: float, target: Target) -> float:
    """For that many bytes at the peak rate."""
    return count * target.hertz / target.dram_bytes_per_second


def link_cycles(count: float, target: Target) -> float:
    """At the peak rate, for each chip of a line to get all the other chips' parts of that many bytes."""
    return count * (1 - 1 / target.chips) * target.hertz / (target.links * target.link_bytes_per_second)


def streamed(kernels: Sequence[str], reads: Sequence[Spec], writes: Sequence[Spec], cores: int, target: Target) -> Work:
    """`kernels` are the rates that each tile costs. With none, the launch only moves pages."""
    largest = max((*reads, *writes), key=tiles_in)
    work: dict[str, float] = defaultdict(float, launch=1)
    share = 1 / cores
    if any(kernel in BY_ROWS for kernel in kernels):
        rows = math.ceil(math.prod(largest.padded_shape[:-1]) / TILE_SIZE)
        work["reduced row"] = math.ceil(rows / cores)
        share = work["reduced row"] / rows
    for kernel in kernels:
        tiles = tiles_in(writes[0] if kernel == "regroup" else largest)
        work[kernel] += link_cycles(largest.nbytes, target) if kernel == "link" else math.ceil(tiles * share)
    if "link" in kernels:
        work["hop"] = target.chips - 1
    for tensors, suffix in ((reads, ""), (writes, " out")):
        for memory, name in ((DRAM, "dram page"), (L1, "l1 page")):
            # The operands' pages are asked for together, and awaited together.
            pages = max((pages_in(x) for x in tensors if x.memory is memory), default=0)
            work[name + suffix] = math.ceil(pages * share)
    work["read"] = sum(x.nbytes for x in reads if x.memory.is_interleaved or not kernels) * share
    work["dram"] = dram_cycles(sum(x.nbytes for x in (*reads, *writes) if x.memory is DRAM), target)
    work["l1"] = sum(x.nbytes for x in (*reads, *writes) if x.memory is L1) / math.prod(target.grid)
    return work


def broadcasts(reads: Sequence[Spec], result: Spec) -> bool:
    """Whether the reader has to spread a row or a column of an operand over each tile."""
    return any((1, 1, *x.shape)[-2:] != (1, 1, *result.shape)[-2:] for x in reads)
