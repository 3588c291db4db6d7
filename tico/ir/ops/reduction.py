"""Operators that combine the elements along axes."""

from tico.ir.dims import Dim, surely_at_most
from tico.ir.dtypes import DType, Type
from tico.ir.graph import Value
from tico.ir.ops.declare import builtin, declare, declared, expect, expect_axes


def _reduced(x: Value, axes: tuple[int, ...], keep_dims: bool) -> Type:
    expect(axes, "it needs an axis")
    expect_axes(x, *axes)
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep_dims or axis not in axes)
    return Type(shape, x.dtype)


def _numbers(x: Value, *, axes: tuple[int, ...], keep_dims: bool = False) -> Type:
    expect(x.dtype is not DType.BOOL, "it takes numbers")
    return _reduced(x, axes, keep_dims)


def _booleans(x: Value, *, axes: tuple[int, ...], keep_dims: bool = False) -> Type:
    expect(x.dtype is DType.BOOL, "it takes booleans")
    return _reduced(x, axes, keep_dims)


def _position(x: Value, *, axis: int, dtype: DType = DType.INT64) -> Type:
    expect(dtype in (DType.INT32, DType.INT64), "indices are int32 or int64")
    return Type(_numbers(x, axes=(axis,)).shape, dtype)


SUM = declare("SUM", _numbers, may_overflow=True)
MEAN = declare("MEAN", _numbers)
REDUCE_MAX = declare("REDUCE_MAX", _numbers)
REDUCE_MIN = declare("REDUCE_MIN", _numbers)
REDUCE_PROD = declare("REDUCE_PROD", _numbers, may_overflow=True)
REDUCE_ANY = declare("REDUCE_ANY", _booleans)
REDUCE_ALL = declare("REDUCE_ALL", _booleans)
REDUCTIONS = {SUM, MEAN, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, REDUCE_ANY, REDUCE_ALL}

ARG_MAX = declare("ARG_MAX", _position)  # in a tie, the lowest index
ARG_MIN = declare("ARG_MIN", _position)


@declared(may_overflow=True)
def CUMSUM(x: Value, *, axis: int) -> Type:
    _numbers(x, axes=(axis,))
    return x.type


@builtin
def TOPK_V2(x: Value, *, k: Dim) -> list[Type]:
    """The `k` largest on the last axis and their indices, in falling order. In a tie the lower index comes first."""
    _numbers(x, axes=(x.rank - 1,))
    expect(not surely_at_most(k, -1) and not surely_at_most(x.shape[-1] + 1, k), f"it has no {k} largest")
    return [Type((*x.shape[:-1], k), x.dtype), Type((*x.shape[:-1], k), DType.INT32)]


@builtin
def SOFTMAX(x: Value, *, beta: float = 1.0) -> Type:
    """The softmax of `beta * x`, on the last axis."""
    expect(x.rank > 0 and x.dtype.is_float, "it takes floats with an axis")
    return x.type


@builtin
def LOG_SOFTMAX(x: Value) -> Type:
    """The logarithm of the softmax, on the last axis."""
    expect(x.rank > 0 and x.dtype.is_float, "it takes floats with an axis")
    return x.type
