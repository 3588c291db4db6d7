from tico.ir import Builder, Node, Value, ops, rewrites
from tico.rewrites.constants.fold_scale_and_shift import is_per_channel

_CONVOLUTIONS = (ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.TRANSPOSE_CONV)


@rewrites(ops.MUL, ops.ADD, ops.RELU, ops.RELU6, ops.RELU_N1_TO_1)
def sink_reshapes(g: Builder, node: Node) -> Value | None:
    """Move the reshape after a 1-D convolution past what can then fold into it.

    Before: y = relu(reshape(conv(x): [N, 1, L, C], [N, L, C]))
    After:  y = reshape(relu(conv(x)), [N, L, C])
    """
    x, *vectors = node.inputs
    reshape = x.made_by(ops.RESHAPE, alone=True)
    if not reshape or not reshape.inputs[0].made_by(*_CONVOLUTIONS, alone=True):
        return None
    image = reshape.inputs[0]
    per_channel = all(is_per_channel(vector, image) for vector in vectors)
    if not per_channel or x.shape[-1:] != image.shape[-1:] or x.shape != node.output.shape:
        return None
    return g.reshape(g.clone_with(node, image, *vectors), x.shape)
