"""Folding a constant factor or term into the weight and the bias of the layer before it."""

from collections.abc import Callable, Iterator
from functools import partial

from tico.ir import Builder, Node, Rewriter, Value, ops, rewrites
from tico.ir.digits import leads_to_digits
from tico.rewrites.constants.folding import Derived, FoldingBuilder
from tico.rewrites.constants.storing import evaluated
from tico.rewrites.match import before_reshapes, either_order, plain

CHANNEL_AXIS = {
    ops.CONV_2D: 0,
    ops.TRANSPOSE_CONV: 0,
    ops.FULLY_CONNECTED: 0,
    ops.DEPTHWISE_CONV_2D: 3,
    ops.CONV_3D: 4,
}
"""The operators that have a weight and a bias, each with the weight's axis of output channels."""

_SMALL_TERM, _LARGE_TERM = 4, 256
"""From these sizes on, bfloat16 has steps of 1/32 and of 2."""


def is_per_channel(vector: Value, result: Value) -> bool:
    return vector.data is not None and vector.rank <= result.rank and all(dim == 1 for dim in vector.shape[:-1])


def _is_a_place(node: Node, term: Value) -> bool:
    """Whether the term is an offset, as a grid's is. In the bias it would round the layer's own small result away."""
    assert term.data
    if node.op is not ops.ADD or term.dtype.is_half or not term.numel:
        return False
    size = float(term.data.tensor().nan_to_num(0, 0, 0).abs().max())
    return size >= _LARGE_TERM or node.source.needs_float32 or (size >= _SMALL_TERM and leads_to_digits(node.output))


def _layers_before(node: Node, *, through_reshapes: bool) -> Iterator[tuple[Node, Value]]:
    """A layer with constant weights that only `node` reads, and the constant that `node` applies to its channels."""
    for y, vector in either_order(node):
        result = before_reshapes(y, alone=True) if through_reshapes else y
        layer = plain(result, *CHANNEL_AXIS, alone=True)
        if layer is None or y.shape != node.output.shape or not is_per_channel(vector, y):
            continue
        fits = vector.numel == 1 or y.shape[-1] == result.shape[-1]
        if fits and all(x.data for x in layer.inputs[1:]) and not _is_a_place(node, vector):
            yield layer, vector


def _absorbed(g: Builder, node: Node, layer: Node, vector: Value, keep: Callable[[Value], Value]) -> Value:
    """`layer` with the work of `node` in its constants. `keep` may evaluate those, which come as recipes."""
    x, weight, *bias = layer.inputs
    lazy = FoldingBuilder(g.source)
    row = lazy.broadcast_to(lazy.reshape(vector, (-1,)), layer.output.shape[-1:])
    if node.op is ops.ADD:
        bias = [g.add(bias[0], keep(row)) if bias else keep(row)]
    else:
        column = lazy.move_axis(lazy.at_rank(row, weight.rank), -1, CHANNEL_AXIS[layer.op])
        weight, bias = keep(lazy.mul(weight, column)), [g.mul(b, keep(row)) for b in bias]
    return g.reshape(g.clone_with(layer, x, weight, *bias, activation=node.attrs["activation"]), node.output.shape)


def _evaluated_now(g: Rewriter, constant: Value) -> Value:
    return evaluated(g, constant.data, constant.name) if isinstance(constant.data, Derived) else constant


@rewrites(ops.MUL, ops.ADD)
def fold_scale_and_shift(g: Rewriter, node: Node) -> Value | None:
    """At export, fold a constant for each channel, which is what batch norm comes to, into the weight and the bias.

    Before: y = conv(x, w, b) * s + t
    After:  y = conv(x, w * s, b * s + t)
    """
    for layer, vector in _layers_before(node, through_reshapes=False):
        assert vector.data
        weight = layer.inputs[1]
        # A shared weight would be stored twice, a half float rounded twice, and inf would spread through the sums.
        may_scale = len(weight.uses) == 1 and not weight.dtype.is_half and layer.op is not ops.FULLY_CONNECTED
        if node.op is ops.ADD or (may_scale and vector.data.tensor().isfinite().all()):
            g.source = layer.source
            unnamed = Value.constant(vector.data)  # the results are named after the layer's weight alone
            return _absorbed(g, node, layer, unnamed, partial(_evaluated_now, g))
    return None


@rewrites(ops.MUL, ops.ADD)
def fuse_into_weights(g: Builder, node: Node) -> Value | None:
    """The same when a file is lowered, also for linear layers and shared weights: they are scaled as they are uploaded.

    Before: y = reshape(linear(x, w)) * s + b
    After:  y = reshape(linear(x, w * s[:, None], b))
    """
    for layer, vector in _layers_before(node, through_reshapes=True):
        assert vector.data
        # Half floats would lose digits, and a larger factor might make a weight overflow.
        if node.op is ops.ADD or (not vector.dtype.is_half and abs(vector.data.array()).max() < 2**16):
            return _absorbed(g, node, layer, vector, lambda recipe: recipe)
    return None
