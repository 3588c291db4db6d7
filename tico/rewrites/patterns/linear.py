"""A linear layer that a model writes as a matrix product."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites


@rewrites(ops.BATCH_MATMUL)
def matmul_to_linear(g: Builder, node: Node) -> Value | None:
    """A product with a constant matrix is a linear layer, which can take a bias and an activation.

    Before: y = x @ w
    After:  y = linear(x, w.T)
    """
    x, weight = node.inputs
    if weight.data is None or weight.rank != 2 or node.attrs["adjoint_lhs"] or not x.dtype.is_float:
        return None
    return g.op(ops.FULLY_CONNECTED, x, weight if node.attrs["adjoint_rhs"] else g.transpose(weight, (1, 0)))
