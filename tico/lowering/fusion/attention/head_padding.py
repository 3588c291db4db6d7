"""ttnn's attention needs heads of whole tiles. The pad and the unpad are explicit, so that they can be moved away."""

from __future__ import annotations

from tico.ir import Builder, Node, Rewriter, Value, ops, rewrites
from tico.lowering.fusion.attention.heads import HEADS, MERGE_HEADS, project, projection_of
from tico.lowering.fusion.views import heads_side_by_side, view_of
from tico.program.specs import round_up


def _widened(g: Builder, x: Value, axis: int, size: int) -> Value:
    """Pad `x` on one axis with zeros, which add nothing to a product."""
    return g.pad(x, [(0, size - x.shape[axis] if i == axis else 0) for i in range(x.rank)], 0)


def _pads_heads(node: Node | None) -> bool:
    if node is None or node.op is not ops.PAD or node.output.rank != 4:
        return False
    *others, (before, _) = node.attrs["padding"]
    return node.attrs["value"] == 0 and before == 0 and not any(map(any, others))


@rewrites(ops.ATTENTION)
def pad_heads(g: Rewriter, node: Node) -> Value | None:
    """Give Q, K and V one head size that is a multiple of 32.

    Before: y = attention(q, k, v)                       # heads of 20
    After:  y = attention(pad(q), pad(k), pad(v))[..., :20]
    """
    sizes = {x.static_shape[3] for x in node.inputs[:3]}
    size = round_up(max(sizes))
    if sizes == {size}:
        return None
    for x in node.inputs[:3]:
        if (x, size) not in g.memo or not g.memo[x, size].uses:
            g.memo[x, size] = _widened(g, x, 3, size)
    padded = g.clone_with(node, *(g.memo[x, size] for x in node.inputs[:3]), *node.inputs[3:])
    return g.narrow(padded, 3, 0, node.output.shape[3])


@rewrites(ops.PAD)
def cancel_unpad(g: Builder, node: Node) -> Value | None:
    """Drop an unpad and a pad between two attentions: values padded with zeros give a result padded with zeros.

    Before: z = pad(attention(q, k, pad(v))[..., :20])
    After:  z = attention(q, k, pad(v))
    """
    unpad = node.inputs[0].made_by(ops.SLICE)
    attention = unpad and unpad.inputs[0].made_by(ops.ATTENTION)
    if not unpad or not attention or not _pads_heads(node) or attention.output.shape != node.output.shape:
        return None
    is_prefix = not any(unpad.attrs["begin"]) and set(unpad.attrs["step"]) == {1}
    return attention.output if is_prefix and _filled(attention.output) <= unpad.output.static_shape[3] else None


def _filled(x: Value) -> int:
    """How many elements of each head may be other than 0."""
    while (attention := x.made_by(ops.ATTENTION)) is not None:
        x = attention.inputs[2]
    return (x.node.inputs[0] if x.node and _pads_heads(x.node) else x).static_shape[3]


@rewrites(ops.PAD)
def pad_in_weights(g: Builder, node: Node) -> Value | None:
    """Let the projection make the padding.

    Before: q = pad(heads(linear(x, w)))
    After:  q = heads(linear(x, w with rows of zeros))
    """
    heads = node.inputs[0].made_by(HEADS, alone=True)
    if heads is None or not _pads_heads(node) or not (projection := projection_of(g, heads)):
        return None
    layer, *constants = projection
    _, count, _, size = node.output.static_shape
    weight, bias = (
        g.reshape(_widened(g, g.reshape(x, (count, -1, *x.shape[1:])), 1, size), (-1, *x.shape[1:])) for x in constants
    )
    return g.op(HEADS, project(g, layer, weight, bias, len(layer.inputs) == 3), start=0, shape=node.output.shape)


@rewrites(ops.FULLY_CONNECTED)
def unpad_in_weights(g: Builder, node: Node) -> Value | None:
    """Let the next projection skip the padding.

    Before: y = linear(merge(attention(q, k, v)[..., :20]), w)
    After:  y = linear(merge_heads(attention(q, k, v)), w with columns of zeros)
    """
    x, weight, *bias = node.inputs
    whole = x.node.inputs[0] if x.node and x.node.op is ops.RESHAPE else x
    view = view_of(whole)
    if weight.data is None or view.offset or not view.base.made_by(ops.ATTENTION):
        return None
    _, heads, _, padded = shape = view.base.static_shape
    size, rest = divmod(x.static_shape[-1], heads)
    if rest or size >= padded or not view.walks(heads_side_by_side(shape, size)):
        return None
    columns = g.reshape(_widened(g, g.reshape(weight, (-1, heads, size)), 2, padded), (-1, heads * padded))
    return g.clone_with(node, g.reshape(g.op(MERGE_HEADS, view.base), (*x.shape[:-1], -1)), columns, *bias)
