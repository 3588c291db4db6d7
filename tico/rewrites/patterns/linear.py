"""Constant factors and biases that go into the weights of the product before them."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.rewrites.constants.fold_scale_and_shift import CHANNEL_AXIS
from tico.rewrites.match import before_reshapes, either_order, is_row, plain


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


@rewrites(ops.ADD, ops.MUL)
def fuse_into_weights(g: Builder, node: Node) -> Value | None:
    """Fold a constant for each channel, or one for all, into a linear layer or a convolution.

    Export's `fold_scale_and_shift` leaves out what would copy a matrix into the file. Here that is done on upload.

    Before: y = linear(x, w) * s + b
    After:  y = linear(x, w * s[:, None], b)
    """
    for y, constant in either_order(node):
        made = before_reshapes(y, alone=True)
        layer = plain(made, *CHANNEL_AXIS, alone=True)
        if layer is None or constant.data is None or y.shape != node.output.shape:
            continue
        x, weight, *bias = layer.inputs
        for_channels = constant.numel == 1 or (is_row(constant, y) and y.shape[-1] == made.shape[-1])
        if not for_channels or any(operand.data is None for operand in layer.inputs[1:]):
            continue
        row = g.broadcast_to(g.reshape(constant, (-1,)), made.shape[-1:])
        if node.op is ops.ADD:
            bias = [g.add(bias[0], row) if bias else row]
        elif made.dtype.is_half or not abs(constant.data.array()).max() < 2**16:
            continue  # the weights would lose digits, or overflow
        else:
            column = g.move_axis(g.at_rank(row, weight.rank), -1, CHANNEL_AXIS[layer.op])
            weight, bias = g.mul(weight, column), [g.mul(b, row) for b in bias]
        return g.reshape(g.again(layer, x, weight, *bias, activation=node.attrs["activation"]), y.shape)
    return None
