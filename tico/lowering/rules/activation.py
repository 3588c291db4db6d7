"""The activation that a matmul or a convolution applies to its result."""

from __future__ import annotations

from typing import Any

from tico.ir import Builder, Value, ops
from tico.lowering.fusion.activation import ACTIVATED, ACTIVATIONS
from tico.lowering.select.lowerer import Lowerer
from tico.program.calls import refuse_unless
from tico.program.specs import GELU_FROM_TABLE, TtnnObject, unary

_PLAIN = {activated: op for op, activated in ACTIVATED.items()}


def fused_activation(activation: str, from_table: bool = False) -> TtnnObject | None:
    refuse_unless(activation == "NONE" or activation in ACTIVATIONS, f"ttnn cannot fuse {activation}")
    if from_table and activation in ("GELU", "GELU_TANH"):
        return GELU_FROM_TABLE
    return None if activation == "NONE" else unary(activation)


def activate(g: Builder, x: Value, activation: str) -> Value:
    if activation in ops.ACTIVATIONS:
        return g.activate(x, activation)
    op, attrs = ACTIVATIONS[activation]
    return g.op(op, x, **attrs)


def separate_activation(tt: Lowerer, *operands: Value, activation: str, **attrs: Any) -> Value:
    """The last rule of an operator with an activation."""
    refuse_unless(activation != "NONE", "there is no activation to take out")
    plain = tt.g.op(_PLAIN.get(tt.node.op, tt.node.op), *operands, **attrs)
    return activate(tt.g, plain, activation)
