"""Functions of one tensor: rounding, exponentials, trigonometry and activations."""

import math
from collections.abc import Callable
from typing import Any

from tico.export.converters.promotion import as_numbers, overloads
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Builder, DType, Op, Value, ops
from tico.ir.decompositions.elementwise import polynomial

Formula = Callable[..., Value]

_HUGE = 1e9
"""From here on, x * x + 1 is x * x even in float64."""

_ROUNDINGS = {"floor": ops.FLOOR, "ceil": ops.CEIL, "round": ops.ROUND, "trunc": ops.TRUNC}


def _builtin(op: Op) -> Formula:
    return lambda g, x: g.op(op, g.cast(x, g.result.dtype))


def _rounding(op: Op) -> Formula:
    return lambda g, x: g.op(op, x) if x.dtype.is_float else x


def _by_sign(op: Op) -> Formula:
    return lambda g, x: g.cast(g.op(op, as_numbers(g, x)), x.dtype)


for _table, _make in (
    (ops.ATEN_FUNCTIONS, _builtin),
    (_ROUNDINGS, _rounding),
    ({"abs": ops.ABS, "sign": ops.SIGN}, _by_sign),
):
    for _name, _op in _table.items():
        converts(*overloads(_name))(_make(_op))


def formula(names: str) -> Callable[[Formula], Formula]:
    """Register a function of floats that takes several steps. Half floats are rounded once, at the end."""

    def register(body: Formula) -> Formula:
        def convert(g: Converting, x: Value, *args: Any, **kwargs: Any) -> Value:
            return g.cast(body(g, g.widen(g.cast(x, g.result.dtype)), *args, **kwargs), g.result.dtype)

        converts(*overloads(names))(convert)
        return body

    return register


def _logarithm(base: int) -> Formula:
    def body(g: Builder, x: Value) -> Value:
        """The result is exact at powers of the base, as PyTorch's is, since models take its floor."""
        estimate = g.div(g.op(ops.LOG, x), math.log(base))
        whole = g.op(ops.ROUND, estimate)
        return g.select(g.equal(g.binary(ops.POW, base, whole), x), whole, estimate)

    return body


formula("log2")(_logarithm(2))
formula("log10")(_logarithm(10))
formula("exp2")(lambda g, x: g.binary(ops.POW, 2, x))
formula("tan")(lambda g, x: g.div(g.op(ops.SIN, x), g.op(ops.COS, x)))
formula("atan")(lambda g, x: g.binary(ops.ATAN2, x, 1))
formula("asin")(lambda g, x: g.op(ops.ATAN2, x, _other_leg(g, x)))
formula("acos")(lambda g, x: g.op(ops.ATAN2, _other_leg(g, x), x))
formula("atanh")(lambda g, x: g.mul(g.sub(g.op(ops.LOG1P, x), g.op(ops.LOG1P, g.op(ops.NEG, x))), 0.5))


def _other_leg(g: Builder, x: Value) -> Value:
    """sqrt(1 - x * x), without losing digits near 1."""
    return g.op(ops.SQRT, g.mul(g.sub(1, x), g.add(1, x)))


def _half_exp(g: Builder, x: Value) -> Value:
    """exp(x) / 2, which is finite a little further than exp(x)."""
    root = g.op(ops.EXP, g.mul(x, 0.5))
    return g.mul(g.mul(root, 0.5), root)


@formula("cosh")
def cosh(g: Builder, x: Value) -> Value:
    half = _half_exp(g, g.op(ops.ABS, x))
    return g.add(half, g.div(0.25, half))


@formula("sinh")
def sinh(g: Builder, x: Value) -> Value:
    return g.mul(g.op(ops.TANH, x), cosh(g, x))


def _or_log_of_double(g: Builder, x: Value, excess: Value) -> Value:
    """log(1 + excess), where 1 + excess tends to 2 x but may overflow on the way."""
    return g.select(g.greater(x, _HUGE), g.add(g.op(ops.LOG, x), math.log(2)), g.op(ops.LOG1P, excess))


@formula("asinh")
def asinh(g: Builder, x: Value) -> Value:
    size, square = g.op(ops.ABS, x), g.mul(x, x)
    excess = g.add(size, g.div(square, g.add(g.op(ops.SQRT, g.add(square, 1)), 1)))
    return g.mul(g.op(ops.SIGN, x), _or_log_of_double(g, size, excess))


@formula("acosh")
def acosh(g: Builder, x: Value) -> Value:
    above = g.sub(x, 1)
    return _or_log_of_double(g, x, g.add(above, g.mul(g.op(ops.SQRT, above), g.op(ops.SQRT, g.add(x, 1)))))


_ERFC_EXPONENT = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


def scaled_erfc(g: Builder, x: Value, less: Value | float) -> Value:
    """erfc(x) * exp(x * x - less) from 0 on, by the Chebyshev fit of Numerical Recipes, 6.2 (relative error 1.2e-7)."""
    t = g.div(2, g.add(x, 2))
    return g.mul(t, g.op(ops.EXP, g.sub(polynomial(g, t, _ERFC_EXPONENT), less)))


@formula("erfc")
def erfc(g: Builder, x: Value) -> Value:
    """1 - erf(x) would lose the tail."""
    tail = scaled_erfc(g, g.op(ops.ABS, x), g.mul(x, x))
    return g.select(g.less(x, 0), g.sub(2, tail), tail)


@formula("angle")
def angle(g: Builder, x: Value) -> Value:
    return g.select(g.less(x, 0), math.pi, g.select(g.equal(x, x), 0, x))


@formula("round.decimals")
def round_decimals(g: Builder, x: Value, *, decimals: int) -> Value:
    if not x.dtype.is_float:
        require(decimals == 0, "PyTorch does not round integers to decimals")
        return x
    there, back = (g.mul, g.div) if decimals >= 0 else (g.div, g.mul)
    return back(g.op(ops.ROUND, there(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@converts(aten.reciprocal.default)
def reciprocal(g: Converting, x: Value) -> Value:
    return g.div(1, g.cast(x, g.result.dtype))


@converts(aten.gelu.default)
def gelu(g: Converting, x: Value, *, approximate: str) -> Value:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    return g.op(ops.GELU, x, approximate=approximate == "tanh")


@converts(aten.leaky_relu.default)
def leaky_relu(g: Converting, x: Value, slope: float) -> Value:
    if x.dtype is DType.FLOAT64:  # a file holds the builtin's slope as float32
        return g.select(g.greater(x, 0), x, g.mul(x, slope))
    return g.op(ops.LEAKY_RELU, x, alpha=float(slope))


@converts(aten.elu.default)
def elu(g: Converting, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if alpha == scale == input_scale == 1:
        return g.op(ops.ELU, x)
    wide = g.widen(x)
    below = g.mul(g.op(ops.EXPM1, g.mul(wide, input_scale)), alpha * scale)
    return g.cast(g.select(g.greater(wide, 0), g.mul(wide, scale), below), x.dtype)


@converts(aten.softplus.default)
def softplus(g: Converting, x: Value, beta: float, threshold: float) -> Value:
    if (beta, threshold) == (1, 20):
        return g.op(ops.SOFTPLUS, x)
    wide = g.widen(x)
    scaled = g.mul(wide, beta)
    curve = g.div(g.op(ops.LOG1P, g.op(ops.EXP, scaled)), beta)
    return g.cast(g.select(g.greater(scaled, threshold), wide, curve), x.dtype)
