"""Attention, the splitting and merging of its heads, and rotary embedding."""

from __future__ import annotations

from typing import NamedTuple

from tico.ir import Builder, Value, ops
from tico.lowering.calls import require
from tico.lowering.fused import MERGE_HEADS, ROTARY, SPLIT_HEADS
from tico.lowering.lowerer import Lowerer
from tico.lowering.program import DeviceTensor
from tico.lowering.registry import composes, lowers
from tico.lowering.specs import BFLOAT16, TILE

HEADS_FIRST = (0, 2, 1, 3)

# ttnn divides the mask by the scale and subtracts each block's maximum, so -inf and float32's lowest would both end
# as NaN. This is far enough from those, and from any score.
_LOWEST_MASK = -(2.0**100)


class _Mask(NamedTuple):
    finite: Value
    open_rows: Value | None
    """1 for a query that may see some key, and otherwise 0. None if all may."""


@lowers(ops.ATTENTION, layout=TILE)
def attention(
    tt: Lowerer, q: Value, k: Value, v: Value, mask: Value | None = None, *, scale: float, causal: bool
) -> DeviceTensor:
    require(tt.format(q) is BFLOAT16, "ttnn's attention has no float32")
    require(scale > 0, "ttnn's attention needs a positive scale")
    queries, keys = q.static_shape[2], k.static_shape[2]
    if causal and queries != keys:
        causal, mask = False, _causal_mask(tt.g, queries, keys, q)
    ready = mask and tt.once(("mask", mask, queries, keys), lambda: _prepare_mask(tt.g, mask, queries, keys))
    heads = tt.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=ready and ready.finite,
        is_causal=causal,
        scale=scale,
        compute_kernel_config=tt.formats.compute,
    )
    return tt.multiply(heads, ready.open_rows) if ready and ready.open_rows else heads


def _causal_mask(g: Builder, queries: int, keys: int, like: Value) -> Value:
    hidden = g.less(g.unsqueeze(g.iota(queries), 1), g.iota(keys))
    return g.at_rank(g.select(hidden, g.constant(float("-inf"), like.dtype), 0), 4)


def _prepare_mask(g: Builder, mask: Value, queries: int, keys: int) -> _Mask:
    """ttnn gives no zeros for a row that is all -inf, so such rows are found once and cleared in every layer."""
    largest = g.reduce(ops.REDUCE_MAX, mask, [3], keep_dims=True)
    is_open = g.greater(largest, float("-inf"))
    all_open = is_open.data is not None and bool(is_open.data.array().all())
    finite = g.binary(ops.MAXIMUM, g.widen(mask), _LOWEST_MASK)
    return _Mask(g.broadcast_to(finite, (*mask.shape[:2], queries, keys)), None if all_open else is_open)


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


@composes(ROTARY)
def rotate_halves(g: Builder, x: Value, cos: Value, sin: Value) -> Value:
    half = x.shape[3] // 2
    rotated = g.concat([g.op(ops.NEG, g.narrow(x, 3, half, half)), g.narrow(x, 3, 0, half)], 3)
    return g.add(g.mul(x, cos), g.mul(rotated, sin))
