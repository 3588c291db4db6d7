"""GELU written out in elementwise operators."""

from __future__ import annotations

import math
from itertools import zip_longest

import numpy as np

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.rewrites.match import is_about, plain, scaled, with_number

_SLOPE = math.sqrt(2 / math.pi)
# GELU is 0.5 * x * (1 + f(p(x))). For each f, these are the coefficients of the polynomial p.
_INSIDE = {ops.TANH: [0, _SLOPE, 0, 0.044715 * _SLOPE], ops.ERF: [0, math.sqrt(0.5)]}
_DEEPEST = 6


@rewrites(ops.MUL)
def fuse_gelu(g: Builder, node: Node) -> Value | None:
    """Find GELU, in whatever order its factors and its polynomial are written.

    Before: y = 0.5 * x * (1 + tanh(0.7979 * (x + 0.044715 * x ** 3)))
    After:  y = gelu(x, approximate=True)
    """
    factors, number = _factors(node.output, 3)
    if len(factors) != 2 or number != 0.5:
        return None
    for x, gate in (factors, factors[::-1]):
        inner, one = with_number(gate, ops.ADD) or (gate, 0)
        function = inner.made_by(*_INSIDE)
        if one != 1 or function is None or x.shape != node.output.shape:
            continue
        pairs = zip_longest(_polynomial(function.inputs[0], x, _DEEPEST), _INSIDE[function.op], fillvalue=0)
        if all(is_about(found, expected, x) for found, expected in pairs):
            return g.op(ops.GELU, x, approximate=function.op is ops.TANH)
    return None


def _factors(x: Value, depth: int) -> tuple[list[Value], float]:
    """The tensors and the number that `x` is the product of. A tensor with other readers counts as one."""
    alone = depth < 3
    if depth and (pair := scaled(x, alone)):
        factors, number = _factors(pair[0], depth - 1)
        return factors, number * pair[1]
    if depth and (node := plain(x, ops.MUL, alone=alone)):
        (left, a), (right, b) = (_factors(operand, depth - 1) for operand in node.inputs)
        return left + right, a * b
    return [x], 1


def _polynomial(y: Value, x: Value, depth: int) -> np.ndarray:
    """The coefficients of `y` as a polynomial in `x`, lowest first. NaN if it is none."""
    series = np.polynomial.polynomial
    if y is x:
        return np.array([0.0, 1.0])
    if y.scalar is not None:
        return np.array([float(y.scalar)])
    if depth and (pair := scaled(y)):
        return _polynomial(pair[0], x, depth - 1) * pair[1]
    if depth and (pair := with_number(y, ops.POW)) and pair[1] in (2, 3):
        return series.polypow(_polynomial(pair[0], x, depth - 1), int(pair[1]))
    if depth and (node := plain(y, ops.ADD, ops.MUL, ops.SQUARE)):
        terms = [_polynomial(operand, x, depth - 1) for operand in node.inputs]
        return (series.polyadd if node.op is ops.ADD else series.polymul)(terms[0], terms[-1])
    return np.array([math.nan])
