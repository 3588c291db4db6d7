"""Attention, the splitting and merging of its heads, and rotary embedding."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from tico.ir import Builder, DType, Value, ops
from tico.lowering.fusion.attention.heads import HEADS, HEADS_FIRST, MERGE_HEADS
from tico.lowering.fusion.attention.large_masks import finite_mask
from tico.lowering.fusion.attention.qkv import SPLIT_HEADS
from tico.lowering.fusion.attention.rotary import ROTARY
from tico.lowering.fusion.attention.rotary_pairs import ROTARY_PAIRS
from tico.lowering.rules.norm import NORMS
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless, shared_operand
from tico.program.calls.attention import HIDDEN
from tico.program.calls.table import FLOAT32_DESTINATION_TILES
from tico.program.specs import BFLOAT8_B, BFLOAT16, TILE, TILE_SIZE, TtnnObject, round_up
from tico.program.steps import Call, DeviceTensor, Tensor

# The sink is a key with no value, whose score lies between HIDDEN and the lowest finite mask. It takes all the weight
# of a query for which every key is hidden, which then gives zeros, and none of any other.
_SINK = -(2.0**95)
_LARGEST_HEAD = 1024
_CHUNK_ELEMENTS = 256 * 64
_QUARTER_TURNS = np.kron(np.eye(TILE_SIZE // 2), [[0, 1], [-1, 0]])[None, None]


@lowers(ops.ATTENTION, layout=TILE)
def attention(
    tt: Lowerer, q: Value, k: Value, v: Value, mask: Value | None = None, *, scale: float, causal: bool
) -> DeviceTensor | Value:
    refuse_unless(tt.format(q) is BFLOAT16, "ttnn's attention has no float32")
    refuse_unless(scale > 2**-20, "ttnn's attention needs a positive scale")
    refuse_unless(q.static_shape[3] <= _LARGEST_HEAD, "the heads do not fit in L1")
    queries, keys = q.static_shape[2], k.static_shape[2]
    if causal and queries != keys:
        return _causal_in_a_square(tt.g, q, k, v, scale)
    is_fast = tt.formats.is_fast(tt.node)
    ready = mask and tt.once(("mask", mask, queries, keys), lambda: _prepare_mask(tt, mask, queries, keys))
    if mask and ready and is_fast and scale == 1 and keys % TILE_SIZE == 0 and _has_one_size(mask):
        # Each head reads the mask from DRAM, which can take longer than its products.
        ready = tt.once(("small mask", ready), partial(tt.typecast, ready, BFLOAT8_B))
    # ttnn scales the sink with the scores.
    sink = mask and tt.g.full((1, q.shape[1], 1, 1), _SINK / scale, DType.FLOAT32)
    key_tiles = tt.tiles(k)
    return tt.scaled_dot_product_attention(
        q,
        tt.with_fill(key_tiles, 0) if _may_have_stale_padding(tt, key_tiles) else key_tiles,
        v,
        attn_mask=ready,
        attention_sink=sink,
        is_causal=causal,
        scale=scale,
        program_config=_chunks(q.static_shape, keys, math.prod(tt.target.planning_grid), is_fast),
        compute_kernel_config=tt.formats.compute_of_layer(tt.node),
    )


def _causal_in_a_square(g: Builder, q: Value, k: Value, v: Value, scale: float) -> Value:
    """No query sees the keys beyond the last one's place, and queries beyond the last key's see them all."""
    side = min(q.static_shape[2], k.static_shape[2])
    parts = [g.op(ops.ATTENTION, *(g.narrow(x, 2, 0, side) for x in (q, k, v)), scale=scale, causal=True)]
    if rest := q.static_shape[2] - side:
        parts.append(g.op(ops.ATTENTION, g.narrow(q, 2, side, rest), k, v, scale=scale))
    return g.concat(parts, 2)


def _may_have_stale_padding(tt: Lowerer, x: DeviceTensor) -> bool:
    """A reshape of tiles pads with whatever lay in L1. A key of that can score more than any mask takes away."""
    sources: set[Tensor] = {x}
    for step in reversed(tt.program.steps if x.spec.is_padded else ()):
        if isinstance(step, Call) and not sources.isdisjoint(step.results) and not _tames_padding(step):
            if step.function == "ttnn.reshape" and shared_operand(step) is None and step.results[0].layout is TILE:
                return True
            sources.update(operand for operand in step.operands if operand.spec.is_padded)
    return False


def _tames_padding(call: Call) -> bool:
    """Whether the rows that pad its result are zeros, or at least normalised."""
    if call.function == "ttnn.permute":
        return call.args[1][-2] < len(call.args[1]) - 2 and shared_operand(call) is None
    return call.function in ("ttnn.to_layout", "ttnn.embedding", *NORMS.values())


def _chunks(shape: tuple[int, ...], keys: int, cores: int, is_fast: bool) -> TtnnObject:
    """The largest chunks that fit and give every core work. ttnn's default is one tile, with an approximate exp."""
    batch, heads, queries, size = shape

    def chunk(length: int, most: int) -> int:
        most = min(most, _CHUNK_ELEMENTS // size)
        return next((n for n in (256, 128, 64) if n <= most and round_up(length) % n == 0), TILE_SIZE)

    return TtnnObject("ttnn.SDPAProgramConfig")(
        compute_with_storage_grid_size=TtnnObject("device.compute_with_storage_grid_size")(),
        q_chunk_size=chunk(queries, min(128, batch * heads * queries // cores)),
        k_chunk_size=chunk(keys, keys),
        exp_approx_mode=is_fast,
    )


def _has_one_size(mask: Value) -> bool:
    """Whether it holds only 0 and one other number, so that a shared exponent loses nothing."""
    choice = mask.made_by(ops.SELECT_V2)
    sides = [x.scalar for x in choice.inputs[1:]] if choice else []
    return 0 in sides and None not in sides


def _prepare_mask(tt: Lowerer, mask: Value, queries: int, keys: int) -> DeviceTensor:
    g, choice = tt.g, mask.made_by(ops.SELECT_V2)
    if choice and all(x.data is not None for x in choice.inputs[1:]):
        # A boolean mask, as most are: making its two sides finite costs no launch.
        finite = g.select(choice.inputs[0], *(finite_mask(g, x) for x in choice.inputs[1:]))
    else:
        finite = finite_mask(g, mask)
    tiles = tt.tiles(g.broadcast_to(finite, (*mask.shape[:2], queries, keys)))
    return tt.with_fill(tiles, HIDDEN) if keys % TILE_SIZE else tiles


@composes(HEADS)
def cut_heads(g: Builder, x: Value, *, start: int, shape: tuple[int, ...]) -> Value:
    batch, heads, length, size = shape
    return g.transpose(g.reshape(g.narrow(x, -1, start, heads * size), (batch, length, heads, size)), HEADS_FIRST)


@lowers(SPLIT_HEADS, layout=TILE)
def split_heads(tt: Lowerer, x: Value, *, heads: int, key_heads: int) -> tuple[DeviceTensor, ...]:
    grouped = None if key_heads == heads else key_heads
    return tt.split_query_key_value_and_split_heads(x, num_heads=heads, num_kv_heads=grouped, transpose_key=False)


@composes(SPLIT_HEADS)
def slice_heads(g: Builder, x: Value, *, heads: int, key_heads: int) -> list[Value]:
    every = g.transpose(g.reshape(x, (*x.shape[:2], heads + 2 * key_heads, -1)), HEADS_FIRST)
    spans = (0, heads), (heads, key_heads), (heads + key_heads, key_heads)
    return [g.narrow(every, 1, *span) for span in spans]


@lowers(MERGE_HEADS, layout=TILE)
def merge_heads(tt: Lowerer, x: Value) -> DeviceTensor:
    return tt.concatenate_heads(x)


@composes(MERGE_HEADS)
def transpose_heads(g: Builder, x: Value) -> Value:
    return g.transpose(x, HEADS_FIRST)


@lowers(ROTARY, layout=TILE)
def rotary(tt: Lowerer, x: Value, cos: Value, sin: Value) -> DeviceTensor:
    """All sequences have the same positions, so the batch counts as more heads."""
    batch, heads, length, size = x.static_shape
    rotated = tt.tiles(x, shape=(1, batch * heads, length, size))
    return tt.rotary_embedding_hf(rotated, cos, sin, compute_kernel_config=tt.formats.compute)


@composes(ROTARY)
def rotate_halves(g: Builder, x: Value, cos: Value, sin: Value) -> Value:
    half = x.shape[3] // 2
    rotated = g.concat([g.op(ops.NEG, g.narrow(x, 3, half, half)), g.narrow(x, 3, 0, half)], 3)
    return g.add(g.mul(x, cos), g.mul(rotated, sin))


@lowers(ROTARY_PAIRS, layout=TILE)
def rotary_pairs(tt: Lowerer, x: Value, cos: Value, sin: Value) -> DeviceTensor:
    """The batch counts as more heads, which share their tables or have one each."""
    batch, heads, length, size = x.static_shape
    outer = (1, 1) if cos.shape[:2] == sin.shape[:2] == (1, 1) else (batch, heads)
    tables = (
        tt.once(("table", table, outer, length, size), partial(tt.g.broadcast_to, table, (*outer, length, size)))
        for table in (cos, sin)
    )
    is_long = size > FLOAT32_DESTINATION_TILES * TILE_SIZE
    return tt.rotary_embedding_llama(
        tt.tiles(x, shape=(1, batch * heads, length, size)),
        *(tt.tiles(table, shape=(1, math.prod(outer), length, size)) for table in tables),
        tt.g.constant(_QUARTER_TURNS, DType.FLOAT32),
        compute_kernel_config=tt.formats.narrow_compute if is_long else tt.formats.compute,
    )


@composes(ROTARY_PAIRS)
def rotate_neighbours(g: Builder, x: Value, cos: Value, sin: Value) -> Value:
    pairs = g.reshape(x, (-1, 2))
    turned = g.concat([g.op(ops.NEG, g.narrow(pairs, 1, 1, 1)), g.narrow(pairs, 1, 0, 1)], 1)
    return g.add(g.mul(x, cos), g.mul(g.reshape(turned, x.shape), sin))
