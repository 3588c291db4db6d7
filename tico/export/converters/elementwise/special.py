"""Special functions: the normal distribution's tails and quantiles, modified Bessel functions and polygamma.

Each is as accurate as float32 allows. A smooth factor is a polynomial, which is fitted to PyTorch's float64 function.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tico.export.converters.elementwise.functions import Formula, erfc, formula, scaled_erfc
from tico.export.converters.promotion import in_float32
from tico.export.registry import aten, decomposes, require
from tico.ir import Builder, Value, ops
from tico.ir.decompositions.elementwise import polynomial

_ROOT_2 = math.sqrt(2)


def _special(names: str) -> Callable[[Formula], Formula]:
    def register(body: Formula) -> Formula:
        formula(names)(lambda g, x: body(in_float32(g), x))
        return body

    return register


@cache
def _coefficients(function: Callable[[Tensor], Tensor], low: float, high: float, degree: int) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(lambda x: function(torch.from_numpy(x)).numpy(), degree, [low, high])
    return np.polynomial.chebyshev.cheb2poly(fit.coef).round(11).tolist()  # the last digits depend on the machine


def _fitted(g: Builder, x: Value, function: Callable[[Tensor], Tensor], low: float, high: float, degree: int) -> Value:
    """`function(x)` between `low` and `high`."""
    centred = g.mul(g.sub(x, (low + high) / 2), 2 / (high - low))
    return polynomial(g, centred, _coefficients(function, low, high, degree))


@_special("special_erfcx")
def erfcx(g: Builder, x: Value) -> Value:
    right = scaled_erfc(g, g.op(ops.ABS, x), 0)
    return g.select(g.less(x, 0), g.sub(g.mul(g.op(ops.EXP, g.mul(x, x)), 2), right), right)


@_special("special_log_ndtr")
def log_ndtr(g: Builder, x: Value) -> Value:
    t = g.div(x, _ROOT_2)
    left = g.sub(g.op(ops.LOG, g.mul(scaled_erfc(g, g.op(ops.ABS, t), 0), 0.5)), g.mul(t, t))
    return g.select(g.less(x, -1), left, g.op(ops.LOG1P, g.mul(erfc(g, t), -0.5)))


def _stretch(depth: Tensor) -> Tensor:
    """erfinv(x) / x, where `depth` is -log(1 - x * x)."""
    x = (-torch.expm1(-depth)).sqrt()
    return -torch.special.ndtri(torch.exp(-depth) / (2 + 2 * x)) / (_ROOT_2 * x)


def _stretch_in_the_tail(logarithm: Tensor) -> Tensor:
    return _stretch(logarithm.exp()) / (logarithm / 2).exp()


def _inverse_erf(g: Builder, x: Value, rest: Value) -> Value:
    """`rest` is 1 - x * x, which the caller can compute without cancellation."""
    depth = g.op(ops.NEG, g.op(ops.LOG, rest))
    logarithm = g.op(ops.LOG, g.clamp(depth, 5, 700))
    tail = g.mul(_fitted(g, logarithm, _stretch_in_the_tail, math.log(5), math.log(700), 12), g.op(ops.SQRT, depth))
    return g.mul(x, g.select(g.less(depth, 5), _fitted(g, depth, _stretch, 0, 5, 9), tail))


_special("erfinv")(lambda g, x: _inverse_erf(g, x, g.mul(g.sub(1, x), g.add(1, x))))


@_special("special_ndtri")
def ndtri(g: Builder, p: Value) -> Value:
    return g.mul(_inverse_erf(g, g.sub(g.mul(p, 2), 1), g.mul(g.mul(p, 4), g.sub(1, p))), _ROOT_2)


_BEND = 4
"""The Bessel functions are fitted in t = _BEND / (_BEND + |x|), which brings all numbers to between 0 and 1."""


def _smooth_i0e(t: Tensor) -> Tensor:
    return torch.special.i0e(_BEND / t - _BEND) / t.sqrt()


def _smooth_i1e(t: Tensor) -> Tensor:
    return torch.special.i1e(_BEND / t - _BEND) / (t.sqrt() * (1 - t))


def _scaled_bessel(g: Builder, x: Value, smooth: Callable[[Tensor], Tensor]) -> Value:
    t = g.div(_BEND, g.add(g.op(ops.ABS, x), _BEND))
    pieces = (_fitted(g, t, smooth, low, low + 0.5, 12) for low in (0, 0.5))
    return g.mul(g.select(g.less(t, 0.5), *pieces), g.op(ops.SQRT, t))


@_special("special_i0e")
def i0e(g: Builder, x: Value) -> Value:
    return _scaled_bessel(g, x, _smooth_i0e)


@_special("special_i1e")
def i1e(g: Builder, x: Value) -> Value:
    finite = g.clamp(x, -1e30, 1e30)
    return g.mul(_scaled_bessel(g, x, _smooth_i1e), g.div(finite, g.add(g.op(ops.ABS, finite), _BEND)))


_special("i0 special_modified_bessel_i0")(lambda g, x: g.mul(i0e(g, x), g.op(ops.EXP, g.op(ops.ABS, x))))
_special("special_i1 special_modified_bessel_i1")(lambda g, x: g.mul(i1e(g, x), g.op(ops.EXP, g.op(ops.ABS, x))))


@_special("special_spherical_bessel_j0")
def spherical_j0(g: Builder, x: Value) -> Value:
    is_infinite = g.equal(g.op(ops.ABS, x), math.inf)
    return g.select(g.equal(x, 0), 1, g.select(is_infinite, 0, g.div(g.op(ops.SIN, x), x)))


_FIRST_TERMS = 8
_BERNOULLI_OVER_FACTORIAL = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600)
_HIGHEST_ORDER = 20


def _zeta(power: int, q: Tensor) -> Tensor:
    """Hurwitz's, for positive `q`: the first terms of its sum, and the formula of Euler and Maclaurin for the rest."""
    first = (q[..., None] + torch.arange(_FIRST_TERMS)).pow(-power).sum(-1)
    step = 1 / (q + _FIRST_TERMS)
    rest = 1 / (power - 1) + step / 2
    for k, factor in enumerate(_BERNOULLI_OVER_FACTORIAL, 1):
        rest = rest + factor * math.prod(range(power, power + 2 * k - 1)) * step.pow(2 * k)
    return first + rest * step.pow(power - 1)


@decomposes(aten.polygamma.default)
def polygamma(order: int, x: Tensor) -> Tensor:
    require(order <= _HIGHEST_ORDER, f"polygamma is exported up to the order {_HIGHEST_ORDER}")
    if not order:
        return x.digamma()
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    x, power = x.to(torch.promote_types(dtype, torch.float32)), order + 1
    sign, fraction = (-1) ** power, x - x.round()
    right = _zeta(power, torch.where(x < 0, 1 - x, x))
    # The sum over all integers has the period 1, and below 0 it is what remains of that.
    periodic = fraction.pow(-power) + _zeta(power, 1 + fraction) + sign * _zeta(power, 1 - fraction)
    return (torch.where(x < 0, periodic - sign * right, right) * float(sign * math.factorial(order))).to(dtype)
