"""SiLU written out."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.rewrites.match import either_order, plain


@rewrites(ops.MUL)
def fuse_silu(g: Builder, node: Node) -> Value | None:
    """Find SiLU.

    Before: y = x * sigmoid(x)
    After:  y = silu(x)
    """
    for x, gate in either_order(node) if plain(node.output, ops.MUL) else ():
        sigmoid = gate.made_by(ops.LOGISTIC, alone=True)
        if sigmoid is not None and sigmoid.inputs[0] is x:
            return g.op(ops.SILU, x)
    return None
