"""The cutting of a projection into attention heads, and their merging afterwards."""

from __future__ import annotations

from tico.ir import Builder, Node, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.lowering.fusion.attention.rotary import ROTARY
from tico.lowering.fusion.attention.rotary_pairs import ROTARY_PAIRS
from tico.lowering.fusion.views import REARRANGEMENTS, heads_side_by_side, view_of

HEADS_FIRST = (0, 2, 1, 3)
_READERS = (ops.ATTENTION, ops.PAGED_ATTENTION, ops.PAGED_WRITE)
# What models do to heads between the projection and the attention.
_ON_THE_WAY = (ROTARY, ROTARY_PAIRS, ops.RMS_NORM, ops.LAYER_NORM, ops.CONCATENATION, ops.DYNAMIC_UPDATE_SLICE, ops.PAD)


@fused()
def HEADS(x: Value, *, start: int, shape: tuple[int, ...]) -> Type:
    """H * D columns of `x`, which has B * S rows, from `start` on, as `shape`, which is [B, H, S, D]."""
    return Type(shape, x.dtype)


@fused()
def MERGE_HEADS(x: Value) -> Type:
    """From [B, H, S, D] to [B, S, H * D]."""
    batch, heads, length, size = x.shape
    return Type((batch, length, heads * size), x.dtype)


@rewrites(*REARRANGEMENTS)
def find_heads(g: Builder, node: Node) -> Value | None:
    """Find the split of a projection into heads, whichever reshapes, slices and transposes it is written in.

    Before: k = y[..., 64:128].reshape(B, S, 2, 32).transpose(1, 2)
    After:  k = heads(y, start=64, shape=[B, 2, S, 32])
    """
    x = node.output
    if x.rank != 4 or x.numel == 0 or not _feeds_attention(x, 3):
        return None
    view, (batch, heads, length, size) = view_of(x), x.static_shape
    width = view.base.static_shape[-1] if view.base.rank else 0
    is_columns = view.base.numel == batch * length * width and view.offset + heads * size <= width
    if is_columns and view.walks([(batch, length * width), (heads, size), (length, width), (size, 1)]):
        return g.op(HEADS, view.base, start=view.offset, shape=x.shape)
    return None


def _feeds_attention(x: Value, steps: int) -> bool:
    if any(reader.op in _READERS and x in reader.inputs[:3] for reader in x.uses):
        return True
    return steps > 0 and any(r.op in _ON_THE_WAY and _feeds_attention(r.output, steps - 1) for r in x.uses)


@rewrites(ops.TRANSPOSE, ops.RESHAPE)
def merge_heads(g: Builder, node: Node) -> Value | None:
    """Put the heads side by side in one launch.

    Before: y = attention(q, k, v).transpose(1, 2).reshape(B, S, H * D)
    After:  y = merge_heads(attention(q, k, v))
    """
    view = view_of(node.output)
    if not view.base.made_by(ops.ATTENTION, ops.PAGED_ATTENTION):
        return None
    shape = view.base.static_shape
    if (paged := view.base.made_by(ops.PAGED_ATTENTION)) and shape[2:3] == paged.inputs[3].shape:
        return None  # decoding gives the tokens first
    # With one query no element moves, but each head's row still has a tile of its own.
    is_whole_row = node.op is ops.TRANSPOSE or node.output.shape[-1:] == (shape[1] * shape[3],)
    if shape[1] > 1 and is_whole_row and view.walks(heads_side_by_side(shape, shape[3])):
        return g.reshape(g.op(MERGE_HEADS, view.base), node.output.shape)
    return None


def projection_of(g: Builder, heads: Node) -> tuple[Node, Value, Value] | None:
    """The linear layer that HEADS cuts, and its rows of the weight and the bias, if those are constant."""
    layer = heads.inputs[0].made_by(ops.FULLY_CONNECTED)
    if layer is None or layer.attrs["activation"] != "NONE" or any(x.data is None for x in layer.inputs[1:]):
        return None
    if any(reader.op is not HEADS for reader in layer.output.uses):
        return None
    _, weight, *bias = layer.inputs
    start, count = heads.attrs["start"], heads.output.shape[1] * heads.output.shape[3]
    rows = g.narrow(bias[0], 0, start, count) if bias else g.full((count,), 0, weight.dtype)
    return layer, g.narrow(weight, 0, start, count), rows


def project(g: Builder, layer: Node, weight: Value, bias: Value, has_bias: bool) -> Value:
    """Copy `layer` with another weight. The copy keeps the layer's source line."""
    source, g.source = g.source, layer.source
    result = g.clone_with(layer, layer.inputs[0], weight, *[bias] * has_bias)
    g.source = source
    return result
