"""Keeps NaN and infinity on their way to an operator that tests for them.

A kernel that writes bfloat16 turns NaN into an infinity, so these values are float32. There, moves, arithmetic and
sums keep NaN. The operators of `RESTORES` do not, and have it put back.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from tico.ir import Builder, DType, Graph, Node, Op, Value, ops
from tico.ir.digits import COMPARISONS
from tico.rewrites.match import before_reshapes


def tested_values(graph: Graph) -> set[Value]:
    """The results of the tests for NaN or infinity, and every computed float that leads to one."""
    tested = {node.output for node in graph.nodes if _is_test(node)}
    tested.update(filter(None, map(_masked_softmax, graph.outputs)))
    for node in reversed(graph.nodes):
        if not tested.isdisjoint(node.outputs):
            tested.update(x for x in node.inputs if x.dtype.is_float and x.node is not None)
    return tested


def _is_test(node: Node) -> bool:
    if node.op.nests or node.attrs.get("keeps_nan"):  # the latter stands for a test outside a branch or a loop
        return not node.op.nests or any(map(tested_values, node.graphs))
    if node.op not in COMPARISONS or not node.inputs[0].dtype.is_float:
        return False
    a, b = node.inputs
    return a is b or any(
        bound.scalar in (math.inf, -math.inf) and not _finds_hidden_rows(node, x) for x, bound in ((a, b), (b, a))
    )


def _finds_hidden_rows(test: Node, x: Value) -> bool:
    """PyTorch's own guards in logsumexp and in attention's softmax. They need only infinities, which bfloat16 has."""
    if (size := x.made_by(ops.ABS)) is not None:
        return test.op is ops.EQUAL and before_reshapes(size.inputs[0]).made_by(ops.REDUCE_MAX) is not None
    return test.op is ops.EQUAL and all(reader.op is ops.REDUCE_ALL for reader in test.output.uses)


def _masked_softmax(output: Value) -> Value | None:
    """A softmax that the caller gets to see, and whose mask may hide a whole row. Such a row is NaN."""
    while (move := output.made_by(ops.RESHAPE, ops.TRANSPOSE)) is not None:
        output = move.inputs[0]
    softmax = output.made_by(ops.SOFTMAX, ops.LOG_SOFTMAX)
    return output if softmax and _is_masked(softmax.inputs[0], steps=4) else None


def _is_masked(x: Value, steps: int) -> bool:
    node = x.made_by(ops.SELECT_V2, ops.ADD, ops.MUL, ops.DIV, ops.RESHAPE, ops.TRANSPOSE)
    if node is None or not steps:
        return False
    return any(operand.scalar == -math.inf or _is_masked(operand, steps - 1) for operand in node.inputs)


def _is_nan(g: Builder, x: Value) -> Value:
    return g.op(ops.NOT_EQUAL, x, x)


def _elementwise(g: Builder, node: Node) -> Value:
    """These kernels compare, and take a NaN for a number beyond the infinity of its sign."""
    result = g.clone_with(node, *node.inputs)
    for x in node.inputs:
        if x.data is None:
            result = g.select(_is_nan(g, x), math.nan, result)
    return result


def _cast(g: Builder, node: Node) -> Value:
    (x,) = node.inputs
    rounds = x.dtype.is_float and node.output.dtype is DType.BFLOAT16
    return _elementwise(g, node) if rounds else g.clone_with(node, x)


def _extreme(g: Builder, node: Node) -> Value:
    (x,) = node.inputs
    return g.select(g.op(ops.REDUCE_ANY, _is_nan(g, x), **node.attrs), math.nan, g.clone_with(node, x))


def _product(g: Builder, node: Node) -> Value:
    """The matrix engine takes NaN and infinity for large numbers, so two more products count the terms that are.

    A sum with such terms is infinite if all of them are infinities of one sign, and NaN otherwise.
    """
    a, b, *bias = node.inputs
    zeros = [g.full(x.shape, 0, x.dtype) for x in bias]

    def product(*factors: Value) -> Value:
        return g.clone_with(node, *factors, *zeros)

    def sign(x: Value) -> Value:
        return g.sub(g.cast(g.greater(x, 0), x.dtype), g.cast(g.less(x, 0), x.dtype))

    counts, signs = [], []
    for x, other, order in ((a, b, 1), (b, a, -1)):
        if x.data is None:
            is_finite = g.less(g.op(ops.ABS, x), math.inf)
            odd = g.select(is_finite, g.constant(0, x.dtype), 1)
            counts.append(product(*(odd, g.full(other.shape, 1, x.dtype))[::order]))
            signs.append(product(*(g.mul(odd, sign(x)), sign(other))[::order]))
    result = product(a, b)
    if counts:
        count, signed = reduce(g.add, counts), reduce(g.add, signs)
        beyond = g.select(g.equal(g.op(ops.ABS, signed), count), g.mul(signed, math.inf), math.nan)
        result = g.select(g.greater(count, 0), beyond, result)
    return reduce(g.add, bias, result)


_ELEMENTWISE = (
    *(ops.RELU, ops.RELU6, ops.RELU_N1_TO_1, ops.LEAKY_RELU, ops.ELU, ops.HARD_SWISH, ops.HARD_SIGMOID),
    *(ops.LOGISTIC, ops.SILU, ops.SOFTPLUS, ops.ERF, ops.EXPM1, ops.LOG1P, ops.MAXIMUM, ops.MINIMUM, ops.ATAN2),
    *(ops.FLOOR, ops.CEIL, ops.ROUND, ops.TRUNC, ops.FLOOR_DIV, ops.FLOOR_MOD),
)
_PRODUCTS = (ops.FULLY_CONNECTED, ops.BATCH_MATMUL, ops.CONV_2D, ops.DEPTHWISE_CONV_2D)

RESTORES: dict[Op, Callable[[Builder, Node], Value]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys((ops.REDUCE_MAX, ops.REDUCE_MIN), _extreme),
    **dict.fromkeys(_PRODUCTS, _product),
    ops.CAST: _cast,
}
"""The operators whose float32 kernels lose a NaN, each with what computes it and puts that back."""
