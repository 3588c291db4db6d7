"""Activations that the operator before them applies."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.lowering.fused import ACTIVATED, ACTIVATIONS
from tico.rewrites.match import before_reshapes


@rewrites(*(op for op, _ in ACTIVATIONS.values()))
def fuse_activation(g: Builder, node: Node) -> Value | None:
    """Apply an activation while the result is still in the matrix engine's registers.

    Beyond export's `fuse_activations`, it knows ttnn's own activations and looks through reshapes.

    Before: y = gelu(linear(x, w))
    After:  y = linear(x, w, activation=GELU)
    """
    name = next(name for name, activation in ACTIVATIONS.items() if activation == (node.op, node.attrs))
    is_circles = name in ops.ACTIVATIONS
    made = before_reshapes(node.inputs[0], alone=True)
    layer = made.node if is_circles else made.made_by(*ACTIVATED)
    if layer is None or len(made.uses) != 1 or layer.attrs.get("activation") != "NONE":
        return None
    g.source = layer.source
    result = g.op(layer.op if is_circles else ACTIVATED[layer.op], *layer.inputs, **{**layer.attrs, "activation": name})
    return g.reshape(result, node.output.shape)
