"""Activations that the operator before them applies."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops
from tico.lowering.fused import ACTIVATED, ACTIVATIONS
from tico.rewrites.fuse_activations import fuses


@fuses(*(op for op, _ in ACTIVATIONS.values()))
def fuse_activation(g: Builder, layer: Node, activation: Node) -> Value | None:
    """Apply one of ttnn's activations while the result is still in the matrix engine's registers.

    Before: y = gelu(linear(x, w))
    After:  y = linear(x, w, activation=GELU)
    """
    name = next(name for name, known in ACTIVATIONS.items() if known == (activation.op, activation.attrs))
    op = layer.op if name in ops.ACTIVATIONS else ACTIVATED.get(layer.op)
    if op is None or layer.attrs.get("activation") != "NONE":
        return None
    return g.op(op, *layer.inputs, **{**layer.attrs, "activation": name})
