"""The residual sum before a norm."""

from __future__ import annotations

from tico.ir import Builder, Node, Op, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.rewrites.match import plain


@fused()
def RESIDUAL_NORM(x: Value, residual: Value, *vectors: Value, norm: Op, epsilon: float) -> Type:
    """LAYER_NORM or RMS_NORM of `x + residual`."""
    return x.type


@rewrites(ops.LAYER_NORM, ops.RMS_NORM)
def fuse_residual(g: Builder, node: Node) -> Value | None:
    """Let the norm add the residual, if nothing else reads the sum.

    Before: y = layer_norm(x + r)
    After:  y = layer_norm(x, residual=r)
    """
    total, *vectors = node.inputs
    add = plain(total, ops.ADD, alone=True)
    if add is None or any(x.numel != total.numel for x in add.inputs):
        return None
    terms = [g.reshape(x, total.shape) for x in add.inputs]
    return g.op(RESIDUAL_NORM, *terms, *vectors, norm=node.op, epsilon=node.attrs["epsilon"])
