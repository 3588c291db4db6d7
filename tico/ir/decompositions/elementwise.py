"""Elementwise functions that Circle lacks. Half floats are computed in float32, as PyTorch does."""

import math
from collections.abc import Callable, Sequence

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.decompositions.registry import decomposition_of
from tico.ir.graph import Op, Value

Function = Callable[[Builder, Value], Value]


def function(op: Op) -> Callable[[Function], Function]:
    def register(body: Function) -> Function:
        decomposition_of(op)(lambda g, x: g.cast(body(g, g.widen(x)), x.dtype))
        return body

    return register


def polynomial(g: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    result = g.mul(x, coefficients[-1])
    for coefficient in reversed(coefficients[1:-1]):
        result = g.mul(g.add(result, coefficient), x)
    return g.add(result, coefficients[0])


@function(ops.SILU)
def silu(g: Builder, x: Value) -> Value:
    return g.mul(x, g.op(ops.LOGISTIC, x))


@function(ops.HARD_SIGMOID)
def hard_sigmoid(g: Builder, x: Value) -> Value:
    return g.div(g.op(ops.RELU6, g.add(x, 3)), 6)


@function(ops.SOFTPLUS)
def softplus(g: Builder, x: Value) -> Value:
    return g.select(g.greater(x, 20), x, g.op(ops.LOG1P, g.op(ops.EXP, x)))


@function(ops.TRUNC)
def trunc(g: Builder, x: Value) -> Value:
    return g.select(g.less(x, 0), g.op(ops.CEIL, x), g.op(ops.FLOOR, x))


@function(ops.LOG1P)
def log1p(g: Builder, x: Value) -> Value:
    """Near 0, 1 + x loses the digits of x; 2 atanh(x / (2 + x)) keeps them."""
    s = g.div(x, g.add(x, 2))
    series = g.mul(s, polynomial(g, g.mul(s, s), [2 / n for n in range(1, 16, 2)]))
    return g.select(g.less(g.op(ops.ABS, x), 0.25), series, g.op(ops.LOG, g.add(x, 1)))


@function(ops.EXPM1)
def expm1(g: Builder, x: Value) -> Value:
    series = g.mul(x, polynomial(g, x, [1 / math.factorial(n) for n in range(1, 11)]))
    return g.select(g.less(g.op(ops.ABS, x), 0.25), series, g.sub(g.op(ops.EXP, x), 1))


@function(ops.ERF)
def erf(g: Builder, x: Value) -> Value:
    """The Taylor series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun (error below 1.5e-7)."""
    square, size = g.mul(x, x), g.op(ops.ABS, x)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    near = g.mul(x, polynomial(g, square, taylor))
    t = g.div(1, g.add(g.mul(size, 0.3275911), 1))
    tail = g.mul(t, polynomial(g, t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]))
    far = g.mul(g.op(ops.SIGN, x), g.sub(1, g.mul(tail, g.op(ops.EXP, g.op(ops.NEG, square)))))
    return g.select(g.less(size, 0.5), near, far)
