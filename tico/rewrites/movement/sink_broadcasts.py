from tico.ir import Builder, Node, Value, ops, rewrites


def _unbroadcast(value: Value) -> Value:
    node = value.made_by(ops.BROADCAST_TO)
    return node.inputs[0] if node else value


@rewrites(*ops.ELEMENTWISE, ops.ATTENTION)
def sink_broadcasts(g: Builder, node: Node) -> Value | None:
    """Broadcast last, if at all: elementwise operators and attention's mask broadcast by themselves.

    Before: y = exp(broadcast(a, [8, 8])) + b
    After:  y = exp(a) + b
    """
    first = 3 if node.op is ops.ATTENTION else 0
    operands = [_unbroadcast(value) for value in node.inputs[first:]]
    if all(new is old for new, old in zip(operands, node.inputs[first:])):
        return None
    if node.op is ops.ATTENTION:
        return g.clone_with(node, *node.inputs[:first], g.at_rank(operands[0], 4))
    return g.broadcast_to(g.clone_with(node, *operands), node.output.shape)
