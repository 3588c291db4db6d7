import torch

from tico.ir import Node, Rewriter, Value, ops, rewrites
from tico.rewrites.constants.storing import elementwise

CHANNEL_AXIS = {
    ops.CONV_2D: 0,
    ops.TRANSPOSE_CONV: 0,
    ops.FULLY_CONNECTED: 0,
    ops.DEPTHWISE_CONV_2D: 3,
    ops.CONV_3D: 4,
}
"""The operators that have a weight and a bias, each with the weight's axis of output channels."""


def is_per_channel(vector: Value, result: Value) -> bool:
    return vector.data is not None and vector.rank <= result.rank and all(dim == 1 for dim in vector.shape[:-1])


@rewrites(ops.MUL, ops.ADD)
def fold_scale_and_shift(g: Rewriter, node: Node) -> Value | None:
    """Fold a constant for each channel, which is what batch norm comes to, into the weight and the bias.

    Before: y = conv(x, w, b) * s + t
    After:  y = conv(x, w * s, b * s + t)
    """
    for result, vector in (node.inputs, node.inputs[::-1]):
        layer = result.made_by(*CHANNEL_AXIS, alone=True)
        if not layer or layer.attrs["activation"] != "NONE" or result.shape != node.output.shape:
            continue
        x, weight, *bias = layer.inputs
        if not is_per_channel(vector, result) or not all(value.data for value in (weight, *bias)):
            continue
        assert vector.data and weight.data
        axis, activation = CHANNEL_AXIS[layer.op], node.attrs["activation"]
        numbers = vector.data.tensor().reshape(-1).expand(weight.static_shape[axis])
        g.source = layer.source
        if node.op is ops.ADD:
            shift = g.tensor(numbers.contiguous())
            return g.again(layer, x, weight, g.add(bias[0], shift) if bias else shift, activation=activation)
        # A shared weight would be stored twice, a half float rounded twice, and inf would spread through the sums.
        if (
            len(weight.uses) == 1
            and not weight.dtype.is_half
            and layer.op is not ops.FULLY_CONNECTED
            and numbers.isfinite().all()
        ):
            factors = weight.data.tensor(), numbers.view(-1, *[1] * (weight.rank - 1 - axis))
            scaled = elementwise(g, torch.mul, factors, weight.type, weight.name)
            return g.again(layer, x, scaled, g.mul(bias[0], g.tensor(numbers)), activation=activation)
    return None
