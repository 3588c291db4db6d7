from tico.ir import Builder, Node, Value, ops, rewrites


@rewrites(ops.RELU, ops.RELU6, ops.RELU_N1_TO_1)
def fuse_activations(g: Builder, node: Node) -> Value | None:
    """Make an activation an attribute of the operator before it.

    Before: y = relu(conv(x, w, b))
    After:  y = conv(x, w, b, activation=RELU)
    """
    (x,) = node.inputs
    if x.node is None or len(x.uses) != 1 or x.node.attrs.get("activation") != "NONE":
        return None
    g.source = x.node.source
    return g.again(x.node, *x.node.inputs, activation=node.op.name)
