from collections.abc import Sequence

from tico.ir import Node, Rewriter, Value, rewrites


@rewrites()
def share_subexpressions(g: Rewriter, node: Node) -> Sequence[Value] | None:
    """Compute once what the model computes twice.

    Before: y = exp(x) + exp(x)
    After:  e = exp(x); y = e + e
    """
    operands = tuple((value.data.key, value.type) if value.data else value for value in node.inputs)
    key = (node.op, operands, repr(sorted(node.attrs.items())))  # repr tells 0.0 from -0.0
    earlier = g.memo.get(key)
    if earlier is not None and earlier.live:
        return earlier.outputs
    g.memo[key] = node
    return None
