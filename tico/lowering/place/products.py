"""The grid and the blocks of a product by one matrix. The batch is folded into its rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product as combinations

from tico.program.calls.matmul import LINE_CONFIG, RECTANGLE_CONFIG, block_bytes, fused_activation
from tico.program.calls.table import destination_tiles
from tico.program.cost.launches import product_of
from tico.program.cost.products import Blocking, Product, product_work
from tico.program.cost.rates import cycles_of
from tico.program.specs import FLOAT32, TtnnObject
from tico.program.steps import Call
from tico.program.target import Target

RESERVE = 420 << 10
"""What a call may count on for its buffers. Activations get the rest of L1, and then the call gets what they leave."""
_FEWEST_PAIRS = 256
"""A product with fewer pairs of tiles takes little more than its launch, however it is spread."""
_DEEPEST = 8
"""The first block is awaited in full, and the measured products gain nothing from deeper ones."""
_REREAD_PENALTY = 1.25
"""Reading the weights twice has to save more than the cost model's error."""


def is_worth_tuning(call: Call) -> bool:
    return is_tunable(call) and (product := product_of(call)).items * math.prod(product.sizes) >= _FEWEST_PAIRS


def is_tunable(call: Call) -> bool:
    return (
        call.function in ("ttnn.linear", "ttnn.matmul")
        and math.prod(call.args[1].shape[:-2]) == 1
        and not (call.kwargs.get("transpose_a") or call.kwargs.get("transpose_b"))
        and all(x.memory.is_interleaved and x.dtype is not FLOAT32 for x in (*call.operands, *call.results))
    )


def tune(call: Call, room: int, target: Target) -> None:
    if not is_tunable(call):
        return
    register = destination_tiles(call.kwargs["compute_kernel_config"])
    if best := best_blocking(product_of(call), register, room, target):
        activation = fused_activation(**call.kwargs)
        call.kwargs = {key: item for key, item in call.kwargs.items() if key not in ("activation", "core_grid")}
        call.kwargs["program_config"] = config_of(*best, activation, target)


@lru_cache(1024)
def best_blocking(
    product: Product, register: int, room: int, target: Target
) -> tuple[Blocking, tuple[int, int]] | None:
    def cost(choice: tuple[Blocking, tuple[int, int]]) -> float:
        blocking = choice[0]
        return cycles_of(product_work(product, blocking, target)) * _REREAD_PENALTY ** (blocking.weight_reads > 1)

    down, across = target.grid
    grids = (down, across), (1, down * across), (down * across, 1)
    choices = ((blocking, grid) for grid in grids for blocking in blockings(product, grid, register, room))
    return min(choices, key=cost, default=None)


def blockings(product: Product, grid: tuple[int, int], register: int, room: int) -> Iterator[Blocking]:
    rows, inner, columns = product.sizes
    depths = [depth for depth in _divisors(inner) if depth <= _DEEPEST]
    for height, width in combinations(_shares(rows * product.items, grid[0]), _shares(columns, grid[1])):
        for block in combinations(_divisors(height), _divisors(width)):
            operands = product.a, product.b, product.result
            if depth := next((n for n in depths if block_bytes(*operands, *block, n) <= room), None):
                reads = height // block[0], width // block[1]
                yield Blocking(height, width, depth, 1, *reads, _subblock(block, register))


def _shares(tiles: int, cores: int) -> set[int]:
    """The least that covers the tiles, and the next even count, which divides into better subblocks."""
    least = math.ceil(tiles / cores)
    return {least, min(least + least % 2, tiles)}


@lru_cache(1024)
def _divisors(count: int) -> list[int]:
    return [n for n in range(count, 0, -1) if count % n == 0]


def _subblock(block: tuple[int, ...], register: int) -> tuple[int, int]:
    """The largest part of a block that the destination register holds, and of those the squarest and widest."""
    parts = ((h, w) for h in _divisors(block[0]) for w in _divisors(block[1]) if h * w <= register)
    return max(parts, key=lambda part: (math.prod(part), -sum(part), part[1]))


def config_of(blocking: Blocking, grid: tuple[int, int], activation: TtnnObject | None, target: Target) -> TtnnObject:
    is_line = 1 in grid
    return TtnnObject(LINE_CONFIG if is_line else RECTANGLE_CONFIG)(
        compute_with_storage_grid_size=target.grid[::-1],
        in0_block_w=blocking.depth,
        out_subblock_h=blocking.subblock[0],
        out_subblock_w=blocking.subblock[1],
        out_block_h=blocking.height // blocking.weight_reads,
        out_block_w=blocking.width // blocking.input_reads,
        per_core_M=blocking.height,
        per_core_N=blocking.width,
        fuse_batch=True,
        fused_activation=activation,
        **({"mcast_in0": grid[0] == 1} if is_line else {"transpose_mcast": False}),
    )
