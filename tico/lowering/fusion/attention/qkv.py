"""One matmul and one split for Q, K and V."""

from __future__ import annotations

from tico.ir import Builder, Node, Rewriter, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.ir.rewrite import replace
from tico.lowering.fusion.attention.heads import HEADS, project, projection_of


@fused()
def SPLIT_HEADS(x: Value, *, heads: int, key_heads: int) -> list[Type]:
    """From [B, S, (H + 2G) * D], which is Q, K and V side by side, to [B, H, S, D] and twice [B, G, S, D]."""
    batch, length, width = x.shape
    size = width // (heads + 2 * key_heads)
    return [Type((batch, count, length, size), x.dtype) for count in (heads, key_heads, key_heads)]


@rewrites(HEADS)
def fuse_qkv(g: Rewriter, node: Node) -> Value | None:
    """Compute the three projections of one input together.

    Before: q, k, v = (heads(linear(x, w)) for w in (wq, wk, wv))
    After:  q, k, v = split_heads(linear(x, cat([wq, wk, wv])))
    """
    if node in g.memo:
        return None
    family = _family(node)
    # The new nodes stand where this one did, which is before all readers only if it is the first of its family.
    is_first = not any(member in g.memo for member in family)
    g.memo.update(dict.fromkeys(family))
    if len(family) != 3 or not is_first:
        return None
    family.sort(key=lambda member: (-member.output.static_shape[1], member.attrs["start"]))
    (batch, heads, length, size), key_shape, value_shape = (member.output.static_shape for member in family)
    key_heads = key_shape[1]
    if not key_shape == value_shape == (batch, key_heads, length, size):
        return None
    packed = _packed(g, family)
    if packed is None:
        return None
    split = g.node(SPLIT_HEADS, g.reshape(packed, (batch, length, -1)), heads=heads, key_heads=key_heads)
    for member, result in zip(family, split.outputs):
        if member is not node:
            replace(member, [result])
    return split.outputs[family.index(node)]


def _family(node: Node) -> list[Node]:
    """The HEADS of the same tensor, and of other linear layers over the same input."""
    layer = node.inputs[0].made_by(ops.FULLY_CONNECTED)
    tensors = [node.inputs[0]]
    if layer is not None:
        x = layer.inputs[0]
        tensors = [other.output for other in x.uses if other.op is ops.FULLY_CONNECTED and other.inputs[0] is x]
    return [reader for tensor in tensors for reader in tensor.uses if reader.op is HEADS]


def _packed(g: Builder, family: list[Node]) -> Value | None:
    """One tensor with Q, K and V side by side, or None if their projections cannot be joined."""
    first = family[0].inputs[0]
    q, k, v = (member.output.shape[1] * member.output.shape[3] for member in family)
    places = [(member.inputs[0], member.attrs["start"]) for member in family]
    if places == [(first, 0), (first, q), (first, q + k)] and first.shape[-1] == q + k + v:
        return first
    projections = [projection for member in family if (projection := projection_of(g, member))]
    if len(projections) != 3:
        return None
    layers, weights, biases = zip(*projections)
    has_bias = any(len(layer.inputs) == 3 for layer in layers)
    return project(g, layers[0], g.concat(weights, 0), g.concat(biases, 0), has_bias)
