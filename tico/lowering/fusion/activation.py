"""Activations that the operator before them applies."""

from __future__ import annotations

from typing import Any

from tico.ir import Builder, Node, Op, Type, Value, ops
from tico.rewrites.fuse_activations import fuses


def _activated(op: Op) -> Op:
    def infer(*operands: Value, activation: str, **attrs: Any) -> Type | list[Type]:
        return op.infer(*operands, **attrs)

    return Op(f"ACTIVATED_{op.name}", infer)


ACTIVATED = {op: _activated(op) for op in (ops.FULLY_CONNECTED, ops.CONV_2D, ops.DEPTHWISE_CONV_2D)}
"""Each with an `activation` out of ACTIVATIONS, which has more than Circle's."""

ACTIVATIONS: dict[str, tuple[Op, dict[str, Any]]] = {
    "RELU": (ops.RELU, {}),
    "RELU6": (ops.RELU6, {}),
    "GELU": (ops.GELU, {"approximate": False}),
    "GELU_TANH": (ops.GELU, {"approximate": True}),
    "SILU": (ops.SILU, {}),
    "SIGMOID": (ops.LOGISTIC, {}),
    "TANH": (ops.TANH, {}),
    "HARDSIGMOID": (ops.HARD_SIGMOID, {}),
}
"""What a matmul or a convolution can apply to its result, by the name in `ttnn.UnaryOpType`."""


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
