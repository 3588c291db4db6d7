"""Decompositions for the types and ranks of builtins that LiteRT refuses, aborts on or gets wrong.

Each is exact, and only a file holds them. These have none, so LiteRT refuses them: float64, integer POW outside
int32, and BITWISE_XOR and RIGHT_SHIFT in int64.
"""

from typing import Any

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.decompositions.registry import DecompositionBuilder, decomposition_of
from tico.ir.dims import product, surely_at_most
from tico.ir.dtypes import DType
from tico.ir.graph import Value
from tico.ir.ops.movement import Padding

_NARROW = (DType.BOOL, DType.INT8, DType.UINT8, DType.INT16)
_HIGHEST_RANK = 5
_MOST_PRODUCTS = 1 << 26
_LARGEST_FLOAT_IN_INT64 = 2.0**63 - 2.0**39

_ARITHMETIC = (
    *(ops.ABS, ops.NEG, ops.SIGN, ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FLOOR_DIV, ops.FLOOR_MOD),
    *(ops.EQUAL, ops.NOT_EQUAL, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL),
    *(ops.SUM, ops.REDUCE_PROD, ops.CUMSUM, ops.ARG_MAX, ops.ARG_MIN, ops.BATCH_MATMUL),
)


@decomposition_of(*_ARITHMETIC, only_in_files=True)
def in_int32(g: DecompositionBuilder, *operands: Value, **attrs: Any) -> Value | None:
    """LiteRT takes a narrow integer for a quantised number. Casting back wraps around, as PyTorch does."""
    dtype = operands[0].dtype
    if dtype not in _NARROW or (dtype is DType.BOOL and g.decomposed.op in (ops.EQUAL, ops.NOT_EQUAL)):
        return None
    return g.cast(g.clone_with(g.decomposed, *(g.cast(x, DType.INT32) for x in operands)), g.decomposed.output.dtype)


@decomposition_of(ops.CAST, only_in_files=True)
def float_to_uint8(g: Builder, x: Value, *, dtype: DType) -> Value | None:
    """LiteRT turns a negative float into 0, where PyTorch wraps around."""
    return g.cast(g.cast(x, DType.INT32), dtype) if x.dtype.is_float and dtype is DType.UINT8 else None


@decomposition_of(ops.SQUARE, only_in_files=True)
def integer_square(g: Builder, x: Value) -> Value | None:
    return g.mul(x, x) if x.dtype.is_integer else None


@decomposition_of(ops.ABS, only_in_files=True)
def long_abs(g: Builder, x: Value) -> Value | None:
    return g.binary(ops.MAXIMUM, x, g.op(ops.NEG, x)) if x.dtype is DType.INT64 else None


@decomposition_of(ops.SIGN, only_in_files=True)
def long_sign(g: Builder, x: Value) -> Value | None:
    return g.clamp(x, -1, 1) if x.dtype is DType.INT64 else None


@decomposition_of(ops.DIV, ops.FLOOR_DIV, only_in_files=True)
def long_division(g: DecompositionBuilder, a: Value, b: Value, activation: str = "NONE") -> Value | None:
    """Without its remainder, `a` is a multiple of `b`, and each float32 estimate finds 22 more bits of the factor."""
    if a.dtype is not DType.INT64 or activation != "NONE":
        return None
    remainder = g.binary(ops.FLOOR_MOD, a, b)
    signs_differ = g.binary(ops.NOT_EQUAL, g.less(a, 0), g.less(b, 0))
    rounds_down = g.cast(g.binary(ops.LOGICAL_AND, signs_differ, g.binary(ops.NOT_EQUAL, remainder, 0)), a.dtype)
    rest = g.sub(a, g.sub(remainder, g.mul(b, rounds_down)))  # towards zero, so that it cannot overflow
    divisor = g.cast(b, DType.FLOAT32)

    def estimate(dividend: Value) -> Value:
        ratio = g.op(ops.ROUND, g.div(g.cast(dividend, DType.FLOAT32), divisor))
        return g.cast(g.clamp(ratio, None, _LARGEST_FLOAT_IN_INT64), a.dtype)

    quotient = estimate(rest)
    for _ in range(2):
        quotient = g.add(quotient, estimate(g.sub(rest, g.mul(quotient, b))))
    return g.sub(quotient, rounds_down) if g.decomposed.op is ops.FLOOR_DIV else quotient


@decomposition_of(ops.ARG_MAX, ops.ARG_MIN, only_in_files=True)
def long_position(g: DecompositionBuilder, x: Value, *, axis: int, dtype: DType) -> Value | None:
    if x.dtype is not DType.INT64:
        return None
    best = g.reduce(ops.REDUCE_MAX if g.decomposed.op is ops.ARG_MAX else ops.REDUCE_MIN, x, [axis], keep_dims=True)
    return g.op(ops.ARG_MAX, g.cast(g.equal(x, best), DType.INT32), axis=axis, dtype=dtype)


@decomposition_of(ops.ATAN2, only_in_files=True)
def broadcast_atan2(g: DecompositionBuilder, a: Value, b: Value) -> Value | None:
    """LiteRT does not broadcast here, and does not always notice."""
    shape = g.decomposed.output.shape
    if a.shape == b.shape == shape:
        return None
    return g.op(ops.ATAN2, g.broadcast_to(a, shape), g.broadcast_to(b, shape))


@decomposition_of(ops.PAD, only_in_files=True)
def high_rank_pad(g: Builder, x: Value, *, padding: Padding, value: float) -> Value | None:
    if x.rank <= _HIGHEST_RANK:
        return None
    for axis, pair in enumerate(padding):
        if pair != (0, 0):
            outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            padded = g.pad(g.reshape(x, (product(outer), size, product(inner))), [(0, 0), pair, (0, 0)], value)
            x = g.reshape(padded, (*outer, padded.shape[1], *inner))
    return x


@decomposition_of(ops.BATCH_MATMUL, only_in_files=True)
def integer_matmul(
    g: DecompositionBuilder, a: Value, b: Value, *, adjoint_lhs: bool, adjoint_rhs: bool
) -> Value | None:
    """Multiply all pairs and sum them, unless there are known to be too many products."""
    products = g.decomposed.output.numel * a.shape[-2 if adjoint_lhs else -1]
    if not a.dtype.is_integer or surely_at_most(_MOST_PRODUCTS, products):
        return None
    rows = g.move_axis(a, -1, -2) if adjoint_lhs else a
    columns = b if adjoint_rhs else g.move_axis(b, -1, -2)
    return g.reduce(ops.SUM, g.mul(g.unsqueeze(rows, -2), g.unsqueeze(columns, -3)), [-1])


@decomposition_of(ops.BATCH_MATMUL, only_in_files=True)
def high_rank_matmul(g: DecompositionBuilder, a: Value, b: Value, **attrs: Any) -> Value | None:
    shape = g.decomposed.output.shape
    if len(shape) <= _HIGHEST_RANK:
        return None
    stacks = [
        g.reshape(g.broadcast_to(x, shape[:-2] + x.shape[-2:]), (product(shape[:-2]), *x.shape[-2:])) for x in (a, b)
    ]
    return g.reshape(g.clone_with(g.decomposed, *stacks), shape)
