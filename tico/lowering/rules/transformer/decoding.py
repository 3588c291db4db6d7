"""One step of attention over a key-value cache, which stays where it is."""

from __future__ import annotations

import math

from tico.ir import Builder, DType, Value, ops
from tico.lowering.fusion.attention.qkv import SPLIT_HEADS
from tico.lowering.fusion.attention.rotary import ROTARY
from tico.lowering.fusion.caches.decoding import CACHED_ATTENTION
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.calls.decoding import heads_fit, one_core_each
from tico.program.specs import BFLOAT16, DRAM, INT32, TILE, TILE_SIZE, TtnnObject
from tico.program.steps import DeviceTensor


@lowers(CACHED_ATTENTION, layout=TILE)
def cached_attention(
    tt: Lowerer, x: Value, keys: Value, values: Value, position: Value, *tables: Value, heads: int, scale: float
) -> list[DeviceTensor]:
    refuse_unless(tt.formats.of(tt.result) is BFLOAT16, "ttnn's attention has no float32")
    _, key_heads, room, size = keys.static_shape
    # A position that is on the device already is not uploaded again. The Guard checks its range.
    place = tt.once(("position", position), lambda: _as_index(tt, position))
    q, k, v = tt.nlp_create_qkv_heads_decode(
        tt.tiles(x, shape=(1, 1, 1, int(x.numel)), dtype=BFLOAT16),
        num_heads=heads,
        num_kv_heads=key_heads,
        memory_config=TtnnObject("ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG"),
    )
    if tables:
        cos, sin = tt.once(("rotary tables", *tables), lambda: [_beside_heads(tt, table, size) for table in tables])
        q, k = (
            tt.rotary_embedding_hf(y, cos, sin, is_decode_mode=True, compute_kernel_config=tt.formats.compute)
            for y in (q, k)
        )
    caches = [
        tt.paged_update_cache(tt.tiles(cache, dtype=BFLOAT16), row, update_idxs_tensor=place)
        for cache, row in ((keys, k), (values, v))
    ]
    chunks = TtnnObject("ttnn.SDPAProgramConfig")(
        compute_with_storage_grid_size=TtnnObject("device.compute_with_storage_grid_size")(),
        q_chunk_size=TILE_SIZE,
        k_chunk_size=math.gcd(room, 128),
        exp_approx_mode=False,
    )
    mixed = tt.scaled_dot_product_attention_decode(
        q,
        *caches,
        cur_pos_tensor=place,
        scale=scale,
        program_config=chunks,
        compute_kernel_config=tt.formats.compute if heads_fit(size, tt.formats.compute) else tt.formats.narrow_compute,
        memory_config=DRAM,
    )
    return [mixed, *caches]


def _as_index(tt: Lowerer, position: Value) -> DeviceTensor:
    return tt.rows(next(iter(tt.held(position)), position), shape=(1,), dtype=INT32)


def _beside_heads(tt: Lowerer, table: Value, size: int) -> DeviceTensor:
    return tt.to_memory_config(tt.tiles(table, shape=(1, 1, 1, size), dtype=BFLOAT16), one_core_each((1, 1, 1, size)))


@composes(CACHED_ATTENTION)
def update_and_attend(
    g: Builder, x: Value, keys: Value, values: Value, position: Value, *tables: Value, heads: int, scale: float
) -> list[Value]:
    _, key_heads, room, _ = keys.static_shape
    q, k, v = g.node(SPLIT_HEADS, x, heads=heads, key_heads=key_heads).outputs
    if tables:
        q, k = (g.op(ROTARY, y, *(g.reshape(table, (1, 1, 1, -1)) for table in tables)) for y in (q, k))
    place = g.cast(g.reshape(position, (1,)), DType.INT32)
    start = g.pad(place, [(2, 1)], 0)
    caches = [g.op(ops.DYNAMIC_UPDATE_SLICE, cache, row, start) for cache, row in ((keys, k), (values, v))]
    mask = g.select(g.less(place, g.iota(room)), g.constant(-math.inf, x.dtype), 0)
    return [g.op(ops.ATTENTION, q, *caches, g.at_rank(mask, 4), scale=scale, causal=False), *caches]
