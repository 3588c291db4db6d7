"""A language model's large weights, sharded over the DRAM banks. A decode step then reads them a third faster.

All Programs of a session share one copy of each weight, so the choice goes by the weight alone, and prefill reads it
there too.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from tico.lowering.place import products
from tico.lowering.place.thin_rows import cores_for, is_thin
from tico.program.calls.matmul import BANKED_CONFIG, banked_bytes, fused_activation
from tico.program.calls.table import FLOAT32_DESTINATION_TILES, FLOAT32_TILE_BYTES, destination_tiles, tiles_of
from tico.program.cost.launches import product_of
from tico.program.cost.products import Blocking, Product, banked_work, product_work
from tico.program.cost.rates import RATES, cycles_of
from tico.program.specs import BFLOAT16, TILE_SIZE, Memory, Spec, TtnnObject
from tico.program.steps import Call, Program
from tico.program.target import Target

_ROOM = 1100 << 10
"""Of a core's L1, for such a product's buffers. The rest holds the shards of a few rows."""
_DEEPEST = 16
_MOVES = 4 * RATES["launch"].cycles
"""About what it costs to shard the rows before the product, and to gather them after it."""


def bank_weights(program: Program, target: Target) -> None:
    """Products of one row of tiles get their config here, and their shards from `shard_thin_rows`."""
    readers, weights = program.readers(), {weight.tensor for weight in program.weights}
    for call in program.calls if target.gains_by_banks else ():
        if call.function != "ttnn.linear" or not products.is_tunable(call):
            continue
        constants, product = [call.args[1], *filter(None, [call.kwargs.get("bias")])], product_of(call)
        is_own = all(x in weights and readers[x] == [call] for x in constants)
        if not is_own or product.a.dtype is not BFLOAT16 or not _gains(product.b, product.passes, target):
            continue
        if (config := _config(call, product, target)) is not None:
            call.kwargs = {key: item for key, item in call.kwargs.items() if key not in ("activation", "core_grid")}
            call.kwargs["program_config"] = config
            for x in constants:
                x.spec = replace(x.spec, memory=Memory.BANKED)


def _config(call: Call, product: Product, target: Target) -> TtnnObject | None:
    activation = fused_activation(**call.kwargs)
    if is_thin(product.a):
        columns = product.b.shape[1]
        width = tiles_of(columns) // cores_for(columns, target)
        depth = _depth(product.b, target)
        return TtnnObject(BANKED_CONFIG)(in0_block_w=depth, per_core_M=1, per_core_N=width, fused_activation=activation)
    # `block_bytes` counts a bias, which at these widths would take the room of a second row.
    spare = 0 if "bias" in call.kwargs else product.sizes[2] // target.grid[1] * FLOAT32_TILE_BYTES
    blocking = _on_rectangle(product, destination_tiles(call.kwargs["compute_kernel_config"]), _ROOM + spare, target)
    return None if blocking is None else products.config_of(blocking, target.grid, activation, target)


@lru_cache(256)
def _on_rectangle(product: Product, register: int, room: int, target: Target) -> Blocking | None:
    """Only this grid reads from banks, and only with a core's whole width in one block."""
    whole = (one for one in products.blockings(product, target.grid, register, room) if one.input_reads == 1)
    return min(whole, key=lambda blocking: cycles_of(product_work(product, blocking, target)), default=None)


def _depth(weight: Spec, target: Target) -> int:
    """The deepest block that divides a shard of the rows and fits, or else 0."""
    share = tiles_of(weight.shape[0]) // cores_for(weight.shape[0], target)
    depths = (depth for depth in range(min(share, _DEEPEST), 0, -1) if share % depth == 0)
    return next((depth for depth in depths if banked_bytes(weight, depth) <= _ROOM), 0)


@lru_cache(256)
def _gains(weight: Spec, passes: int, target: Target) -> bool:
    if weight.rank != 2 or not all(cores_for(size, target) for size in weight.shape) or not _depth(weight, target):
        return False

    def with_rows(rows: int) -> Product:
        return Product(Spec((rows, weight.shape[0]), BFLOAT16), weight, Spec((rows, weight.shape[1]), BFLOAT16), passes)

    thin, register = with_rows(TILE_SIZE), FLOAT32_DESTINATION_TILES
    plain = products.best_blocking(thin, register, products.RESERVE, target)
    before = cycles_of(product_work(thin, plain[0], target)) if plain else math.inf
    after = cycles_of(banked_work(thin, _depth(weight, target), target)) + _MOVES
    return after < before and _on_rectangle(with_rows(2 * TILE_SIZE), register, _ROOM, target) is not None
