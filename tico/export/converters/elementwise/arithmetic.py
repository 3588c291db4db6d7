"""Arithmetic, comparison, selection and casts."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tico.errors import TicoWarning
from tico.export.converters.promotion import (
    applying,
    as_numbers,
    combine,
    is_nan,
    operand,
    overloads,
    promoted,
    working_dtype,
)
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Builder, DType, Op, Value, ops

Binary = Callable[[Builder, Value, Value], Value]


def _in_result_dtype(g: Converting, function: Binary, a: Any, b: Any) -> Value:
    return function(g, operand(g, a, g.result.dtype), operand(g, b, g.result.dtype))


def _with_exact_scalars(g: Converting, function: Binary, a: Any, b: Any) -> Value:
    dtype = working_dtype(g.result.dtype, a, b)
    return g.cast(function(g, operand(g, a, dtype), operand(g, b, dtype)), g.result.dtype)


def binary(names: str) -> Callable[[Binary], Binary]:
    """Register a function of two operands that have the result's dtype."""

    def register(function: Binary) -> Binary:
        converts(*overloads(names))(lambda g, a, b: _in_result_dtype(g, function, a, b))
        return function

    return register


binary("maximum max.other")(applying(ops.MAXIMUM))
binary("minimum min.other")(applying(ops.MINIMUM))
binary("atan2")(applying(ops.ATAN2))
binary("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(applying(ops.FLOOR_MOD))
binary("pow.Tensor_Tensor pow.Scalar")(applying(ops.POW))


def _sum(g: Converting, op: Op, a: Any, b: Any, alpha: Any) -> Value:
    dtype = g.result.dtype
    if alpha == 1:
        return _in_result_dtype(g, applying(op), a, b)
    a, b, alpha = (g.widen(operand(g, x, dtype)) for x in (a, b, alpha))
    return g.cast(combine(g, op, a, combine(g, ops.MUL, b, alpha)), dtype)


@converts(aten.add.Tensor, aten.add.Scalar)
def add(g: Converting, a: Any, b: Any, alpha: Any) -> Value:
    return _sum(g, ops.ADD, a, b, alpha)


@converts(aten.sub.Tensor, aten.sub.Scalar)
def sub(g: Converting, a: Any, b: Any, alpha: Any) -> Value:
    return _sum(g, ops.SUB, a, b, alpha)


@converts(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(g: Converting, a: Any, b: Any, alpha: Any) -> Value:
    return _sum(g, ops.SUB, b, a, alpha)


@converts(aten.mul.Tensor, aten.mul.Scalar)
def mul(g: Converting, a: Any, b: Any) -> Value:
    return _with_exact_scalars(g, applying(ops.MUL), a, b)


def _truncated_quotient(g: Builder, a: Value, b: Value) -> Value:
    quotient = g.div(a, b)
    return g.op(ops.TRUNC, quotient) if a.dtype.is_float else quotient


_QUOTIENTS: dict[str | None, Binary] = {
    None: applying(ops.DIV),
    "floor": applying(ops.FLOOR_DIV),
    "trunc": _truncated_quotient,
}


@converts(*overloads("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor true_divide.Scalar"))
def div(g: Converting, a: Any, b: Any, *, rounding_mode: str | None = None) -> Value:
    require(rounding_mode in _QUOTIENTS, f"there is no rounding mode {rounding_mode!r}")
    return _with_exact_scalars(g, _QUOTIENTS[rounding_mode], a, b)


@converts(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(g: Converting, a: Any, b: Any) -> Value:
    return div(g, a, b, rounding_mode="floor")


@binary("fmod.Tensor fmod.Scalar")
def fmod(g: Builder, a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return g.sub(a, g.mul(g.div(a, b), b))
    rest = g.op(ops.FLOOR_MOD, g.op(ops.ABS, a), g.op(ops.ABS, b))  # exact, as a - trunc(a / b) * b is not
    return g.select(g.less(a, 0), g.op(ops.NEG, rest), rest)


@converts(aten.pow.Tensor_Scalar)
def power(g: Converting, x: Value, exponent: Any) -> Value:
    x = g.cast(x, g.result.dtype)
    if exponent in (0.5, -0.5):  # PyTorch takes the root, which differs from the power at -inf
        return g.op(ops.SQRT if exponent > 0 else ops.RSQRT, x)
    return combine(g, ops.POW, x, g.constant(exponent, x.dtype))


@converts(aten.square.default)
def square(g: Converting, x: Value) -> Value:
    return power(g, x, 2)


def _ignoring_nan(op: Op) -> Binary:
    return lambda g, a, b: g.select(is_nan(g, a), b, g.select(is_nan(g, b), a, combine(g, op, a, b)))


binary("fmax")(_ignoring_nan(ops.MAXIMUM))
binary("fmin")(_ignoring_nan(ops.MINIMUM))


@converts(aten.signbit.default)
def signbit(g: Builder, x: Value) -> Value:
    """1 / x tells -0.0 from 0.0. Nothing in Circle reads the sign of a NaN, so that counts as positive."""
    if x.dtype.is_float and (x.data is None or x.data.tensor().isnan().any()):
        warnings.warn(
            f"signbit or copysign at {g.source} takes every NaN for positive, where PyTorch reads its sign bit. "
            "Other numbers are right. If a NaN can get there, replace it first, as with torch.nan_to_num.",
            TicoWarning,
            stacklevel=2,
        )
    negative = g.less(as_numbers(g, x), 0)
    return g.op(ops.LOGICAL_OR, negative, g.less(g.div(1, x), 0)) if x.dtype.is_float else negative


@binary("copysign.Tensor copysign.Scalar")
def copysign(g: Builder, a: Value, b: Value) -> Value:
    size = g.op(ops.ABS, a)
    return g.select(signbit(g, b), g.op(ops.NEG, size), size)


@binary("hypot")
def hypot(g: Builder, a: Value, b: Value) -> Value:
    """The operands are divided by the larger one, so that no square overflows."""
    x, y = (g.op(ops.ABS, g.widen(value)) for value in (a, b))
    large, small = g.op(ops.MAXIMUM, x, y), g.op(ops.MINIMUM, x, y)
    ratio = g.select(g.equal(large, 0), 0, g.div(small, large))
    length = g.mul(large, g.op(ops.SQRT, g.add(g.mul(ratio, ratio), 1)))
    infinite = g.op(ops.LOGICAL_OR, g.equal(x, math.inf), g.equal(y, math.inf))
    return g.cast(g.select(infinite, math.inf, length), a.dtype)


def _comparison(op: Op) -> Callable[..., Value]:
    def convert(g: Converting, a: Any, b: Any) -> Value:
        dtype = promoted(a, b)
        operands = [operand(g, x, dtype) for x in (a, b)]
        return g.op(op, *(operands if op in (ops.EQUAL, ops.NOT_EQUAL) else [as_numbers(g, x) for x in operands]))

    return convert


for _name, _op in {
    "eq": ops.EQUAL,
    "ne": ops.NOT_EQUAL,
    "lt": ops.LESS,
    "le": ops.LESS_EQUAL,
    "gt": ops.GREATER,
    "ge": ops.GREATER_EQUAL,
}.items():
    converts(*overloads(f"{_name}.Tensor {_name}.Scalar"))(_comparison(_op))

converts(aten.isnan.default)(is_nan)


@converts(aten.isinf.default)
def isinf(g: Converting, x: Value) -> Value:
    return g.equal(g.op(ops.ABS, x), math.inf) if x.dtype.is_float else g.full(x.shape, False, DType.BOOL)


@converts(aten.isfinite.default)
def isfinite(g: Converting, x: Value) -> Value:
    return g.less(g.op(ops.ABS, x), math.inf) if x.dtype.is_float else g.full(x.shape, True, DType.BOOL)


def _bound(g: Builder, bound: Any, dtype: DType) -> Value:
    if dtype.is_integer and isinstance(bound, int | float):  # one outside the dtype's range must not wrap round
        limits = torch.iinfo(dtype.to_torch())
        bound = min(max(bound, limits.min), limits.max)
    return operand(g, bound, dtype)


@converts(*overloads("hardtanh clamp clamp.Tensor clip clip.Tensor clamp_min clamp_min.Tensor"))
def clamp(g: Converting, x: Value, low: Any, high: Any = None) -> Value:
    x = g.cast(x, g.result.dtype)
    named = next((name for name, bounds in ops.ACTIVATIONS.items() if bounds == (low, high)), None)
    if named and x.dtype.is_float:
        return g.activate(x, named)
    for op, bound in ((ops.MAXIMUM, low), (ops.MINIMUM, high)):
        if bound is not None:
            x = combine(g, op, x, _bound(g, bound, x.dtype))
    return x


converts(aten.clamp_max.default, aten.clamp_max.Tensor)(lambda g, x, high: clamp(g, x, None, high))
converts(aten.relu.default)(lambda g, x: clamp(g, x, 0))
converts(aten.relu6.default)(lambda g, x: clamp(g, x, 0, 6))


@converts(*overloads("where.self where.ScalarSelf where.ScalarOther where.Scalar"))
def where(g: Converting, condition: Value, a: Any, b: Any) -> Value:
    return g.select(g.cast(condition, DType.BOOL), operand(g, a, g.result.dtype), operand(g, b, g.result.dtype))


@converts(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(g: Converting, x: Value, mask: Value, value: Any) -> Value:
    return where(g, mask, value, x)


@converts(*overloads("_to_copy to.dtype to.dtype_layout to.device to.other type_as"))
def to(g: Converting, x: Value, *where_and_what: Any, **placement: Any) -> Value:
    """The result shows the dtype. A Graph has no devices or memory formats."""
    return g.cast(x, g.result.dtype)


@converts(aten.copy.default, aten.fill.Tensor)
def copy(g: Converting, old: Value, new: Any, non_blocking: bool = False) -> Value:
    return g.broadcast_to(operand(g, new, old.dtype), old.shape)
