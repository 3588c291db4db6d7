"""Powers. ttnn.pow takes no integers, and is right only for finite float32 operands and a base of 0 or more."""

from __future__ import annotations

import math

from tico.ir import Builder, DType, Type, Value, ops
from tico.ir.ops.declare import fused
from tico.lowering.rules.pointwise.elementwise import in_fewer_axes
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.specs import TILE
from tico.program.steps import DeviceTensor

_MOST_FACTORS = 4  # each squaring doubles the error that a float has


@fused()
def POSITIVE_POWER(base: Value, exponent: Value) -> Type:
    """POW, where the base is not negative, and both operands are finite."""
    return ops.POW.infer(base, exponent)  # type: ignore[return-value]


@lowers(ops.POW, layout=TILE, sharded=True)
def whole_power(tt: Lowerer, base: Value, exponent: Value) -> Value:
    """By squaring."""
    g, count = tt.g, exponent.scalar
    is_whole = count is not None and (count >= 0 if base.dtype.is_integer else abs(count) in range(_MOST_FACTORS + 1))
    refuse_unless(is_whole, "the exponent is no fixed whole number")
    if count == 0:
        return g.full(base.shape, 1, base.dtype)
    result = base
    for bit in f"{abs(int(count)):b}"[1:]:
        result = g.op(ops.SQUARE, result)
        result = g.mul(result, base) if bit == "1" else result
    return result if count > 0 else g.div(1, result)


@composes(ops.POW)
def integer_power_by_bits(g: Builder, base: Value, exponent: Value) -> Value:
    """One step for each bit that the exponent may have."""
    refuse_unless(base.dtype.is_integer, "it takes integers")
    is_negative, parity = g.less(exponent, 0), g.binary(ops.FLOOR_MOD, exponent, 2)
    left, bits = g.select(is_negative, parity, exponent), 8 * base.dtype.itemsize
    if base.dtype is DType.INT64:  # from 32 on, only the powers of -1, 0 and 1 fit the device
        left, bits = g.clamp(left, None, g.add(parity, 32)), 6
    result, square = g.constant(1, base.dtype), base
    for _ in range(bits):
        result = g.mul(result, g.select(g.equal(g.binary(ops.FLOOR_MOD, left, 2), 1), square, 1))
        left = g.binary(ops.RIGHT_SHIFT, left, 1)
        square = g.op(ops.SQUARE, g.select(g.greater(left, 0), square, 1))
    vanishes = g.binary(ops.LOGICAL_AND, is_negative, g.binary(ops.NOT_EQUAL, g.op(ops.ABS, base), 1))
    return g.select(vanishes, 0, result)


@lowers(ops.POW)
def float_power(tt: Lowerer, base: Value, exponent: Value) -> Value:
    """The power of the base's size, and then the special cases that constant operands do not rule out."""
    refuse_unless(base.dtype.is_float, "it takes floats")
    g = tt.g
    size, one = g.op(ops.ABS, base), g.constant(1, base.dtype)

    def choose(condition: Value, a: Value, b: Value) -> Value:
        known = set() if condition.data is None else set(condition.data.array().flat)
        return g.select(condition, a, b) if len(known) != 1 else a if known.pop() else b

    def is_whole(x: Value) -> Value:
        return g.equal(g.op(ops.FLOOR, x), x)

    is_finite = g.less(size, math.inf)
    limit = choose(g.greater(exponent, 0), size, choose(g.less(exponent, 0), g.div(1, size), one))
    result = g.op(POSITIVE_POWER, size, exponent)
    may_be_infinite = exponent.data is None or not math.isfinite(exponent.data.array().sum())
    if may_be_infinite:
        grows = g.greater(g.mul(g.sub(size, 1), exponent), 0)
        extreme = g.select(grows, g.constant(math.inf, base.dtype), 0)
        result = choose(g.less(g.op(ops.ABS, exponent), math.inf), result, extreme)
    result = choose(is_finite, result, limit)
    result = choose(g.equal(exponent, exponent), result, exponent)
    if may_be_infinite:
        result = choose(g.equal(size, 1), one, result)
    no_root = choose(is_finite, g.constant(math.nan, base.dtype), one)
    sign = choose(is_whole(g.mul(exponent, 0.5)), one, choose(is_whole(exponent), g.op(ops.NEG, one), no_root))
    result = result if sign is one else choose(g.less(base, 0), g.mul(result, sign), result)
    result = g.broadcast_to(result, tt.result.shape)
    tt.widen_pieces()
    return result


@lowers(POSITIVE_POWER, layout=TILE)
def positive_power(tt: Lowerer, base: Value, exponent: Value) -> DeviceTensor:
    return tt.pow(*tt.alike(base, exponent))


lowers(POSITIVE_POWER)(in_fewer_axes)
