"""Writing to a paged cache in place, and attention that reads it through the page table."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tico.ir import Builder, Value, ops
from tico.lowering.fusion.attention.heads import HEADS_FIRST
from tico.lowering.fusion.attention.rotary import ROTARY
from tico.lowering.fusion.caches.biased_paging import ATTEND_WITH_BIAS, PAGES_WITHIN_HEADS
from tico.lowering.fusion.caches.paging import (
    ATTEND_CHUNK,
    ATTEND_TOKENS,
    FILL_PAGES,
    ROTATE_TOKENS,
    SPLIT_TOKENS,
    WRITE_TOKENS,
    chunk_of,
)
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.calls.decoding import heads_fit, one_core_each
from tico.program.calls.paging import TABLE_ALIGNMENT
from tico.program.specs import BFLOAT16, DRAM, INT32, TILE, TILE_SIZE, TtnnObject
from tico.program.steps import DeviceTensor

_MOST_KEYS_AT_ONCE = 128
_HIDDEN = -(2.0**30)
"""A chunk of keys that are all -inf would give NaN."""


def _require_bfloat16(tt: Lowerer, *operands: Value) -> None:
    refuse_unless(all(tt.formats.of(x) is BFLOAT16 for x in operands), "ttnn's paged cache has no float32")


def _positions(tt: Lowerer, start: Value) -> DeviceTensor:
    """Positions that are on the device already are not uploaded again. The Guard checks their range."""
    return tt.once(
        ("positions", start), lambda: tt.rows(next(iter(tt.held(start)), start), shape=start.shape, dtype=INT32)
    )


def _table(tt: Lowerer, pages: Value, cache: Value) -> DeviceTensor:
    count = cache.static_shape[0]
    refuse_unless(pages.data is None or {*pages.data.array().flat} <= {*range(count)}, "a page is out of range")
    return tt.once(("page table", pages, count), lambda: tt.rows(pages, dtype=INT32, bounds=(0, count - 1)))


def _pages_of(tt: Lowerer, cache: Value) -> DeviceTensor:
    """In the format that it is kept in."""
    dtype = tt.held(cache)[0].dtype
    return tt.tiles(cache, dtype=dtype if dtype.is_block_float else BFLOAT16)


def _sharded(tt: Lowerer, x: Value) -> DeviceTensor:
    """Each sequence's heads on a core of their own."""
    ready = [y for y in tt.held(x) if not y.memory.is_interleaved and x.made_by(SPLIT_TOKENS, ROTATE_TOKENS)]
    return ready[0] if ready else tt.to_memory_config(tt.tiles(x, dtype=BFLOAT16), one_core_each(x.static_shape))


def _config(queries: int, keys: int) -> TtnnObject:
    return TtnnObject("ttnn.SDPAProgramConfig")(
        compute_with_storage_grid_size=TtnnObject("device.compute_with_storage_grid_size")(),
        q_chunk_size=queries,
        k_chunk_size=keys,
        exp_approx_mode=False,
    )


def _scaled(g: Builder, sinks: Value, scale: float) -> Value:
    """ttnn scales the sinks with the scores."""
    return g.div(g.widen(sinks), scale)


@lowers(SPLIT_TOKENS, layout=TILE)
def split_tokens(tt: Lowerer, x: Value, *, heads: int, key_heads: int) -> tuple[DeviceTensor, ...]:
    _require_bfloat16(tt, *tt.node.outputs)
    return tt.nlp_create_qkv_heads_decode(
        tt.tiles(x, shape=(1, *x.static_shape), dtype=BFLOAT16),
        num_heads=heads,
        num_kv_heads=key_heads,
        memory_config=TtnnObject("ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG"),
    )


@composes(SPLIT_TOKENS)
def slice_tokens(g: Builder, x: Value, *, heads: int, key_heads: int) -> list[Value]:
    every = g.reshape(x, (*x.shape[:2], heads + 2 * key_heads, -1))
    return [g.narrow(every, 2, *span) for span in ((0, heads), (heads, key_heads), (heads + key_heads, key_heads))]


@lowers(ROTATE_TOKENS, layout=TILE, sharded=True)
def rotate_tokens(tt: Lowerer, x: Value, *tables: Value) -> DeviceTensor:
    _require_bfloat16(tt, tt.result)
    shape = (1, x.static_shape[1], 1, x.static_shape[3])

    def beside_heads(table: Value) -> DeviceTensor:
        return tt.to_memory_config(tt.tiles(table, shape=shape, dtype=BFLOAT16), one_core_each(shape))

    cos, sin = (tt.once(("rotary table", table), partial(beside_heads, table)) for table in tables)
    return tt.rotary_embedding_hf(
        _sharded(tt, x), cos, sin, is_decode_mode=True, compute_kernel_config=tt.formats.compute
    )


@composes(ROTATE_TOKENS)
def rotate_heads(g: Builder, x: Value, cos: Value, sin: Value) -> Value:
    return g.transpose(g.op(ROTARY, g.transpose(x, HEADS_FIRST), cos, sin), HEADS_FIRST)


@lowers(WRITE_TOKENS, layout=TILE, sharded=True)
def write_tokens(tt: Lowerer, cache: Value, rows: Value, start: Value, pages: Value) -> DeviceTensor:
    _require_bfloat16(tt, cache)
    places = {"update_idxs_tensor": _positions(tt, start), "page_table": _table(tt, pages, cache)}
    return tt.paged_update_cache(_pages_of(tt, cache), _sharded(tt, rows), **places)


@composes(WRITE_TOKENS)
def write_heads(g: Builder, cache: Value, rows: Value, *places: Value) -> Value:
    return g.op(ops.PAGED_WRITE, cache, g.transpose(rows, HEADS_FIRST), *places)


@lowers(ATTEND_TOKENS, layout=TILE, sharded=True)
def attend_tokens(
    tt: Lowerer,
    q: Value,
    keys: Value,
    values: Value,
    start: Value,
    pages: Value,
    *sinks: Value,
    scale: float,
    window: int,
) -> DeviceTensor:
    _require_bfloat16(tt, tt.result)
    g, size = tt.g, q.static_shape[3]
    sink = g.pad(g.unsqueeze(_scaled(g, sinks[0], scale), 1), [(0, 0), (0, TILE_SIZE - 1)]) if sinks else None
    mixed = tt.paged_scaled_dot_product_attention_decode(
        _sharded(tt, q),
        *(_pages_of(tt, cache) for cache in (keys, values)),
        page_table_tensor=_table(tt, pages, keys),
        cur_pos_tensor=_positions(tt, start),
        attention_sink=sink and tt.tiles(sink, dtype=BFLOAT16),
        scale=scale,
        sliding_window_size=window or None,
        program_config=_config(TILE_SIZE, math.gcd(pages.static_shape[1] * keys.static_shape[2], _MOST_KEYS_AT_ONCE)),
        compute_kernel_config=tt.formats.compute if heads_fit(size, tt.formats.compute) else tt.formats.narrow_compute,
        memory_config=DRAM,
    )
    # The heads side by side, in the shape that the model's other activations have.
    return tt.tiles(mixed, shape=(1, q.shape[1], q.shape[2] * size))


@composes(ATTEND_TOKENS)
def attend_heads(g: Builder, q: Value, *others: Value, **attrs: Any) -> Value:
    return g.transpose(g.op(ops.PAGED_ATTENTION, g.transpose(q, HEADS_FIRST), *others, **attrs), HEADS_FIRST)


@lowers(ATTEND_WITH_BIAS, layout=TILE, sharded=True)
def attend_with_bias(tt: Lowerer, q: Value, keys: Value, values: Value, pages: Value, bias: Value) -> DeviceTensor:
    _require_bfloat16(tt, tt.result)
    g, size, reach = tt.g, q.static_shape[3], bias.static_shape[3]
    mask = tt.once(("bias", bias), lambda: g.binary(ops.MAXIMUM, g.transpose(bias, HEADS_FIRST), _HIDDEN))
    mask_tiles = tt.tiles(mask, dtype=BFLOAT16)
    return tt.paged_scaled_dot_product_attention_decode(
        _sharded(tt, q),
        *(tt.tiles(cache, dtype=BFLOAT16) for cache in (keys, values)),
        page_table_tensor=_table(tt, pages, keys),
        is_causal=False,
        attn_mask=mask_tiles,
        scale=1.0,
        program_config=_config(TILE_SIZE, math.gcd(reach, _MOST_KEYS_AT_ONCE)),
        compute_kernel_config=tt.formats.compute if heads_fit(size, tt.formats.compute) else tt.formats.narrow_compute,
        memory_config=DRAM,
    )


@composes(ATTEND_WITH_BIAS)
def gather_and_attend(g: Builder, q: Value, keys: Value, values: Value, pages: Value, bias: Value) -> Value:
    _, rows, heads, size = q.shape
    k, v = (
        g.reshape(g.transpose(g.gather(cache, pages, 0), PAGES_WITHIN_HEADS), (rows, cache.shape[1], -1, size))
        for cache in (keys, values)
    )
    return g.reshape(g.op(ops.ATTENTION, g.reshape(q, (rows, heads, 1, size)), k, v, bias, scale=1.0), q.shape)


@lowers(FILL_PAGES, layout=TILE)
def fill_pages(tt: Lowerer, cache: Value, rows: Value, start: Value, pages: Value) -> DeviceTensor:
    """ttnn fills from the first page of its table, so it gets the part of the table that the chunk lies in."""
    _require_bfloat16(tt, cache)
    g, page_size = tt.g, cache.static_shape[2]
    count, table = rows.static_shape[2] // page_size, _table(tt, pages, cache)

    def own_pages() -> DeviceTensor:
        columns = g.add(g.binary(ops.FLOOR_DIV, start, page_size), g.iota(count, start.dtype))
        return tt.rows(g.gather(pages, columns, 1), dtype=INT32)

    own = table if count == pages.shape[1] else tt.once(("own pages", start, pages, count), own_pages)
    kept = _pages_of(tt, cache)
    return tt.paged_fill_cache(kept, tt.tiles(rows, dtype=kept.dtype), own, batch_idx=0)


@composes(FILL_PAGES)
def write_rows(g: Builder, *operands: Value) -> Value:
    return g.op(ops.PAGED_WRITE, *operands)


@lowers(ATTEND_CHUNK, layout=TILE)
def attend_chunk(
    tt: Lowerer,
    q: Value,
    keys: Value,
    values: Value,
    start: Value,
    pages: Value,
    *sinks: Value,
    scale: float,
    window: int,
) -> DeviceTensor:
    _require_bfloat16(tt, tt.result)
    chunk, table = chunk_of(q, keys, pages), _table(tt, pages, keys)
    if missing := -table.shape[1] % TABLE_ALIGNMENT:
        table = tt.once(("aligned table", table), partial(tt.pad, table, [(0, 0), (0, missing)], 0))
    return tt.chunked_scaled_dot_product_attention(
        tt.tiles(q, dtype=BFLOAT16),
        *(_pages_of(tt, cache) for cache in (keys, values)),
        table,
        chunk_start_idx_tensor=_positions(tt, start),
        attention_sink=tt.tiles(_scaled(tt.g, sinks[0], scale), shape=(1, q.shape[1], 1, 1), dtype=BFLOAT16)
        if sinks
        else None,
        scale=float(np.float32(scale)),
        sliding_window_size=window or None,
        program_config=_config(chunk, chunk),
        compute_kernel_config=tt.formats.compute_of_layer(tt.node),
    )


@composes(ATTEND_CHUNK)
def attend_rows(g: Builder, *operands: Value, **attrs: Any) -> Value:
    return g.op(ops.PAGED_ATTENTION, *operands, **attrs)
