"""The scale of masked attention, moved into the weights."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.lowering.fusion.attention.heads import HEADS, project, projection_of
from tico.lowering.fusion.attention.rotary import ROTARY
from tico.lowering.fusion.attention.rotary_pairs import ROTARY_PAIRS


@rewrites(ops.ATTENTION)
def scale_query_weights(g: Builder, node: Node) -> Value | None:
    """Scale the query weights. At any scale but 1, ttnn spends a launch in every layer on dividing the mask.

    Before: y = attention(heads(linear(x, w)), k, v, mask, scale=s)
    After:  y = attention(heads(linear(x, w * s)), k, v, mask, scale=1)
    """
    q, *others = node.inputs
    scale = node.attrs["scale"]
    rotary = q.made_by(ROTARY, ROTARY_PAIRS, alone=True)
    heads = (rotary.inputs[0] if rotary else q).made_by(HEADS, alone=True)
    if len(others) < 3 or scale == 1 or heads is None or q in others or not (projection := projection_of(g, heads)):
        return None
    layer, *constants = projection
    weight, bias = (g.cast(g.mul(g.widen(x), scale), x.dtype) for x in constants)
    q = g.clone_with(heads, project(g, layer, weight, bias, len(layer.inputs) == 3), start=0)
    return g.clone_with(node, g.clone_with(rotary, q, *rotary.inputs[1:]) if rotary else q, *others, scale=1.0)
