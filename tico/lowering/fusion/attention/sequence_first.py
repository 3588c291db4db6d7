"""torch's MultiheadAttention works on [sequence, batch, width]: tiles pad the batch to 32, and no head kernel fits.

These rewrites put the batch first around the attention. The new transposes cancel against `batch_first=True`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tico.ir import Builder, Node, Rewriter, Value, ops, rewrites
from tico.lowering.fusion.views import REARRANGEMENTS, view_of
from tico.rewrites.match import before_reshapes

_SWAP = (1, 0, 2)


@rewrites(ops.ATTENTION)
def split_batch_from_heads(g: Builder, node: Node) -> Value | None:
    """Keep the batch and the heads on axes of their own, so that strides can describe the cut.

    Before: q = y.reshape(S, B * H, D).transpose(0, 1).reshape(1, B * H, S, D)
    After:  q = y.reshape(S, B, H, D).permute(1, 2, 0, 3)
    """
    operands, masks = node.inputs[:3], node.inputs[3:]
    sources = [source for x in operands if (source := _uncut(x))]
    if len(sources) != 3 or len({(source.shape[-2], x.shape[1]) for x, source in zip(operands, sources)}) != 1:
        return None
    batch, old_batch = sources[0].shape[-2], node.output.shape[0]
    is_strided = not any(view_of(x).base.made_by(ops.RESHAPE) for x in operands)
    if old_batch not in (1, batch) or (old_batch == batch and is_strided):
        return None
    heads = [
        g.transpose(g.reshape(source, (x.shape[2], batch, -1, x.shape[3])), (1, 2, 0, 3))
        for x, source in zip(operands, sources)
    ]
    parted = [g.reshape(x, (batch, -1, *x.shape[2:])) if old_batch != batch and x.shape[1] != 1 else x for x in masks]
    return g.reshape(g.clone_with(node, *heads, *parted), node.output.shape)


def _uncut(x: Value) -> Value | None:
    """The tensor [S, B, H * D] whose split into heads is `x`, if there is one."""
    view, (batch, heads, length, size) = view_of(x), x.static_shape
    source = before_reshapes(view.base)
    row = batch * heads * size
    is_all = source.rank >= 3 and source.numel == x.numel != 0 and math.prod(source.static_shape[-2:]) == row
    if not is_all or source.shape[-3] != length or source.static_shape[-1] % size:
        return None
    return source if view.walks([(batch * heads, size), (length, row), (size, 1)]) else None


@rewrites(ops.FULLY_CONNECTED)
def project_batch_first(g: Rewriter, node: Node) -> Value | None:
    """Transpose before the projection into heads.

    Before: y = linear(x: [S, B, E], w)
    After:  y = linear(x.transpose(0, 1), w).transpose(0, 1)
    """
    x, y = node.inputs[0], node.output
    if x.rank != 3 or x.static_shape[0] < 2 or not any(_cuts_sequence_first(heads, y) for heads in _attended(y)):
        return None
    transpose = x.made_by(ops.TRANSPOSE)
    if transpose and transpose.attrs["perm"] == _SWAP:
        g.memo[x] = transpose.inputs[0]
    elif x not in g.memo or not g.memo[x].uses:
        g.memo[x] = g.transpose(x, _SWAP)
    return g.transpose(g.clone_with(node, g.memo[x], *node.inputs[1:]), _SWAP)


def _attended(x: Value) -> Iterator[Value]:
    """The queries, keys and values that are rearranged from `x`."""
    for reader in x.uses:
        if reader.op in REARRANGEMENTS:
            yield from _attended(reader.output)
        elif reader.op is ops.ATTENTION and x in reader.inputs[:3]:
            yield x


def _cuts_sequence_first(x: Value, projection: Value) -> bool:
    view, (batch, heads, length, size), width = view_of(x), x.static_shape, projection.static_shape[2]
    if view.base is not projection or projection.shape[:2] != (length, batch):
        return False
    return view.walks([(batch, width), (heads, size), (length, batch * width), (size, 1)])


@rewrites(ops.FULLY_CONNECTED)
def merge_batch_first(g: Builder, node: Node) -> Value | None:
    """Transpose after the projection of the merged heads.

    Before: y = linear(attention(q, k, v).permute(2, 0, 1, 3).reshape(S * B, H * D), w)
    After:  y = linear(attention(q, k, v).transpose(1, 2).reshape(B, S, H * D), w).transpose(0, 1)
    """
    x, *constants = node.inputs
    view = view_of(before_reshapes(x))
    if not view.base.made_by(ops.ATTENTION):
        return None
    batch, heads, length, size = view.base.static_shape
    is_sequence_first = view.walks([(length, size), (batch * heads, length * size), (size, 1)])
    if min(batch, length) < 2 or x.shape[-1] != heads * size or not is_sequence_first:
        return None
    merged = g.reshape(g.transpose(view.base, (0, 2, 1, 3)), (batch, length, -1))
    return g.reshape(g.transpose(g.clone_with(node, merged, *constants), _SWAP), node.output.shape)
