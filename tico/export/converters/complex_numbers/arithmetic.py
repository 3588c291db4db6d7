"""Making complex numbers, taking them apart, and elementwise arithmetic.

Finite numbers give what PyTorch gives. Beside a part that is infinite or NaN, the other part may differ.
"""

import math
from collections.abc import Callable
from typing import Any

from tico.export.converters.complex_numbers.pairs import (
    Complex,
    bilinear,
    converts_always,
    converts_complex,
    interleaved,
    is_complex,
    pair,
    real_parts,
)
from tico.export.converters.elementwise.arithmetic import hypot, isfinite, isinf
from tico.export.converters.elementwise.functions import cosh, sinh
from tico.export.converters.promotion import is_nan, operand, promoted
from tico.export.converters.reduction.reduce import vector_norm
from tico.export.registry import Converting
from tico.ir import Builder, DType, Value, ops

_MOST_FACTORS = 16
"""A whole power up to this is multiplied out, which is exact on the axes and cheaper than a logarithm."""


def _typed(g: Converting, x: Any) -> Any:
    """With parts of the result's dtype. What is real stays so."""
    return (pair if is_complex(x) else operand)(g, x, g.result.dtype)


def _whole(g: Converting, z: Any) -> Complex:
    """With both parts in the result's shape and dtype."""
    return pair(g, z, g.result.dtype).map(g.broadcast_to, g.result.shape)


def _negated(g: Builder, x: Value) -> Value:
    return g.op(ops.NEG, x)


def _either(g: Builder, condition: Value, a: Complex, b: Complex) -> Complex:
    return Complex(g.select(condition, a.real, b.real), g.select(condition, a.imag, b.imag))


@converts_always("complex")
def from_parts(g: Converting, real: Value, imag: Value) -> Complex:
    return _whole(g, Complex(real, imag))


@converts_always("polar")
def polar(g: Builder, size: Value, angle: Value) -> Complex:
    return Complex(g.mul(size, g.op(ops.COS, angle)), g.mul(size, g.op(ops.SIN, angle)))


@converts_always("view_as_complex view_as_complex_copy")
def view_as_complex(g: Converting, x: Value) -> Complex:
    joined = x.made_by(ops.CONCATENATION)
    is_stack = joined is not None and joined.attrs["axis"] == x.rank - 1 and len(joined.inputs) == 2
    parts = joined.inputs if joined and is_stack else [g.narrow(x, -1, place, 1) for place in (0, 1)]
    return Complex(*parts).map(g.squeeze, -1)


converts_always("view_as_real view_as_real_copy")(interleaved)
converts_always("real")(lambda g, z: real_parts(z)[0])
converts_always("imag")(lambda g, z: z.imag)


@converts_always("conj _conj _conj_copy conj_physical _conj_physical")
def conj(g: Builder, z: Any) -> Any:
    return Complex(z.real, _negated(g, z.imag)) if is_complex(z) else z


@converts_always("_neg_view _neg_view_copy")
@converts_complex("neg")
def neg(g: Builder, z: Any) -> Any:
    return Complex(_negated(g, z.real), _negated(g, z.imag)) if is_complex(z) else _negated(g, z)


@converts_complex("_to_copy to.dtype to.dtype_layout to.device to.other type_as")
def to(g: Converting, z: Any, *where_and_what: Any, **placement: Any) -> Any:
    """A cast to a real dtype drops the imaginary part, except that any part makes a boolean true."""
    dtype = g.result.dtype
    if is_complex(g.call):
        return _whole(g, z)
    if dtype is DType.BOOL and is_complex(z):
        truths = pair(g, z, dtype)
        return g.broadcast_to(g.op(ops.LOGICAL_OR, truths.real, truths.imag), g.result.shape)
    return g.broadcast_to(operand(g, z.real if is_complex(z) else z, dtype), g.result.shape)


@converts_complex("full full_like fill.Scalar new_full scalar_tensor")
def full(g: Converting, *shape_and_number: Any, **options: Any) -> Any:
    return to(g, shape_and_number[-1])


converts_complex("ones ones_like new_ones")(lambda g, *shape, **options: to(g, 1))
converts_complex("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided")(
    lambda g, *shape, **options: to(g, 0)
)
converts_complex("copy fill.Tensor")(lambda g, old, new, non_blocking=False: to(g, new))


def times(g: Builder, a: Any, b: Any) -> Any:
    return bilinear(g, g.mul, a, b) if is_complex(a) or is_complex(b) else g.mul(a, b)


@converts_complex("mul.Tensor mul.Scalar")
def mul(g: Converting, a: Any, b: Any) -> Any:
    if isinstance(b, complex) and not b.real and not is_complex(a):  # as in exp(1j * angle)
        return _whole(g, Complex(g.constant(0, g.result.dtype), g.mul(_typed(g, a), b.imag)))
    return times(g, _typed(g, a), _typed(g, b))


def _sum(g: Converting, combine: Callable[[Any, Any], Value], a: Any, b: Any, alpha: Any) -> Complex:
    a, b = _typed(g, a), _typed(g, b)
    b = b if alpha == 1 else times(g, b, _typed(g, alpha))
    a, b = pair(g, a, g.result.dtype), pair(g, b, g.result.dtype)
    return Complex(combine(a.real, b.real), combine(a.imag, b.imag))


@converts_complex("add.Tensor add.Scalar")
def add(g: Converting, a: Any, b: Any, alpha: Any) -> Complex:
    return _sum(g, g.add, a, b, alpha)


converts_complex("sub.Tensor sub.Scalar")(lambda g, a, b, alpha: _sum(g, g.sub, a, b, alpha))
converts_complex("rsub.Tensor rsub.Scalar")(lambda g, a, b, alpha: _sum(g, g.sub, b, a, alpha))


@converts_complex("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor true_divide.Scalar")
def div(g: Converting, a: Any, b: Any, *, rounding_mode: None = None) -> Complex:
    a, b = _typed(g, a), _typed(g, b)
    if not is_complex(b):
        return a.map(g.div, b)
    # Scaled by its larger part, the divisor has squares that neither overflow nor vanish.
    larger = g.op(ops.MAXIMUM, g.op(ops.ABS, b.real), g.op(ops.ABS, b.imag))
    unit = b.map(g.div, larger)
    divisor = g.add(g.mul(unit.real, b.real), g.mul(unit.imag, b.imag))
    return bilinear(g, g.mul, a, conj(g, unit)).map(g.div, divisor)


converts_complex("reciprocal")(lambda g, z: div(g, 1, z))


@converts_complex("abs")
def magnitude(g: Builder, z: Complex) -> Value:
    return hypot(g, z.real, z.imag)


@converts_complex("angle")
def angle(g: Builder, z: Complex) -> Value:
    return g.op(ops.ATAN2, z.imag, z.real)


@converts_complex("sgn")
def sgn(g: Builder, z: Complex) -> Complex:
    size = magnitude(g, z)
    return z.map(g.div, g.select(g.equal(size, 0), 1, size))


@converts_complex("linalg_vector_norm")
def norm(g: Converting, z: Any, *args: Any, **options: Any) -> Value:
    return vector_norm(g, magnitude(g, pair(g, z, g.result.dtype)), *args, **options)


@converts_complex("exp")
def exp(g: Builder, z: Complex) -> Complex:
    return polar(g, g.op(ops.EXP, z.real), z.imag)


@converts_complex("log")
def log(g: Builder, z: Complex) -> Complex:
    return Complex(g.op(ops.LOG, magnitude(g, z)), angle(g, z))


@converts_complex("sqrt")
def sqrt(g: Builder, z: Complex) -> Complex:
    """The larger part comes from a sum and the smaller from a quotient, so nothing cancels."""
    larger = g.op(ops.SQRT, g.add(g.mul(magnitude(g, z), 0.5), g.mul(g.op(ops.ABS, z.real), 0.5)))
    smaller = g.div(z.imag, g.select(g.equal(larger, 0), 1, g.mul(larger, 2)))
    is_below = g.less(g.add(z.imag, g.div(1, z.imag)), 0)  # -0.0 is, too
    left = Complex(g.op(ops.ABS, smaller), g.select(is_below, _negated(g, larger), larger))
    return _either(g, g.less(z.real, 0), left, Complex(larger, smaller))


converts_complex("rsqrt")(lambda g, z: div(g, 1, sqrt(g, z)))


@converts_complex("sinh")
def complex_sinh(g: Builder, z: Complex) -> Complex:
    return Complex(g.mul(sinh(g, z.real), g.op(ops.COS, z.imag)), g.mul(cosh(g, z.real), g.op(ops.SIN, z.imag)))


@converts_complex("cosh")
def complex_cosh(g: Builder, z: Complex) -> Complex:
    return Complex(g.mul(cosh(g, z.real), g.op(ops.COS, z.imag)), g.mul(sinh(g, z.real), g.op(ops.SIN, z.imag)))


def _swapped(z: Complex) -> Complex:
    """i times the conjugate, which turns the hyperbolic functions into the circular ones."""
    return Complex(z.imag, z.real)


converts_complex("sin")(lambda g, z: _swapped(complex_sinh(g, _swapped(z))))
converts_complex("cos")(lambda g, z: conj(g, complex_cosh(g, _swapped(z))))


def _multiplied_out(g: Converting, z: Complex, count: int) -> Complex:
    if count <= 1:
        return z if count else _whole(g, 1)
    half = _multiplied_out(g, bilinear(g, g.mul, z, z), count // 2)
    return bilinear(g, g.mul, half, z) if count % 2 else half


@converts_complex("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar square")
def power(g: Converting, base: Any, exponent: Any = 2) -> Complex:
    z = pair(g, base, g.result.dtype)
    if isinstance(exponent, int | float) and exponent == 0.5:
        return sqrt(g, z)
    if isinstance(exponent, int | float) and abs(exponent) <= _MOST_FACTORS and exponent == int(exponent):
        whole = _multiplied_out(g, z, abs(int(exponent)))
        return whole if exponent >= 0 else div(g, 1, whole)
    logarithm, exponent = log(g, z), _typed(g, exponent)
    scaled = bilinear(g, g.mul, logarithm, exponent)
    # The logarithm of 0 is -inf, and a product with a part that is 0 would make NaN of it.
    vanishes = g.op(ops.LOGICAL_AND, g.equal(logarithm.real, -math.inf), g.greater(real_parts(exponent)[0], 0))
    return _either(g, vanishes, pair(g, 0, g.result.dtype), exp(g, scaled))


@converts_complex("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(g: Converting, condition: Value, a: Any, b: Any) -> Complex:
    return _either(g, g.cast(condition, DType.BOOL), pair(g, a, g.result.dtype), pair(g, b, g.result.dtype))


converts_complex("masked_fill.Scalar masked_fill.Tensor")(lambda g, z, mask, value: where(g, mask, value, z))


@converts_complex("eq.Tensor eq.Scalar")
def equal(g: Converting, a: Any, b: Any) -> Value:
    dtype = promoted(*(x.real if is_complex(x) else x for x in (a, b)))
    a, b = pair(g, a, dtype), pair(g, b, dtype)
    return g.op(ops.LOGICAL_AND, g.equal(a.real, b.real), g.equal(a.imag, b.imag))


converts_complex("ne.Tensor ne.Scalar")(lambda g, a, b: g.op(ops.LOGICAL_NOT, equal(g, a, b)))
converts_complex("isnan")(lambda g, z: g.op(ops.LOGICAL_OR, is_nan(g, z.real), is_nan(g, z.imag)))
converts_complex("isinf")(lambda g, z: g.op(ops.LOGICAL_OR, isinf(g, z.real), isinf(g, z.imag)))
converts_complex("isfinite")(lambda g, z: g.op(ops.LOGICAL_AND, isfinite(g, z.real), isfinite(g, z.imag)))
