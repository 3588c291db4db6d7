"""Running reductions along an axis."""

from collections.abc import Callable
from typing import Any

from tico.export.converters.promotion import as_numbers, combine, is_nan, with_axis
from tico.export.registry import Converting, aten, converts
from tico.ir import Builder, DType, Op, Value, ops

Merge = Callable[[list[Value], list[Value]], list[Value]]


def scan(g: Builder, values: list[Value], axis: int, merge: Merge) -> list[Value]:
    """Each element merged with all before it, in log2(n) rounds that double the reach. `merge` is associative."""
    count, reach = int(values[0].shape[axis]), 1
    while reach < count:
        earlier, later = ([g.narrow(x, axis, first, count - reach) for x in values] for first in (0, reach))
        values = [g.concat([g.narrow(x, axis, 0, reach), new], axis) for x, new in zip(values, merge(earlier, later))]
        reach *= 2
    return values


@converts(aten.cumsum.default)
def cumsum(g: Converting, x: Value, dim: int, *, dtype: DType | None) -> Value:
    x = g.cast(x, g.result.dtype)
    return g.cast(g.op(ops.CUMSUM, as_numbers(g, x), axis=dim % x.rank), x.dtype) if x.rank else x


def _running(g: Converting, x: Value, dim: int, function: Callable[[Value, Value], Value]) -> Value:
    wide = with_axis(g, g.widen(g.cast(x, g.result.dtype)))
    (result,) = scan(g, [wide], dim, lambda earlier, later: [function(*earlier, *later)])
    return g.cast(g.reshape(result, x.shape), g.result.dtype)


@converts(aten.cumprod.default)
def cumprod(g: Converting, x: Value, dim: int, *, dtype: DType | None) -> Value:
    def times(a: Value, b: Value) -> Value:
        return combine(g, ops.MUL, a, b)

    return _running(g, x, dim, times)


@converts(aten.logcumsumexp.default)
def logcumsumexp(g: Converting, x: Value, dim: int) -> Value:
    def log_of_sum(a: Value, b: Value) -> Value:
        gap = g.select(g.equal(a, b), 0, g.op(ops.ABS, g.sub(a, b)))  # two infinities may be equal
        return g.add(g.op(ops.MAXIMUM, a, b), g.op(ops.LOG1P, g.op(ops.EXP, g.op(ops.NEG, gap))))

    return _running(g, x, dim, log_of_sum)


def _running_extreme(as_good: Op) -> Callable[..., Any]:
    def convert(g: Converting, x: Value, dim: int) -> list[Value]:
        def merge(earlier: list[Value], later: list[Value]) -> list[Value]:
            wins = g.op(ops.LOGICAL_OR, g.op(as_good, later[0], earlier[0]), is_nan(g, later[0]))
            return [g.select(wins, new, old) for old, new in zip(earlier, later)]

        numbers = with_axis(g, as_numbers(g, x))
        places = g.reshape(g.iota(numbers.shape[dim]), (numbers.shape[dim], *[1] * (~dim % numbers.rank)))
        values, places = scan(g, [numbers, g.broadcast_to(places, numbers.shape)], dim, merge)
        return [g.reshape(g.cast(values, x.dtype), x.shape), g.reshape(g.cast(places, DType.INT64), x.shape)]

    return convert


converts(aten.cummax.default)(_running_extreme(ops.GREATER_EQUAL))
converts(aten.cummin.default)(_running_extreme(ops.LESS_EQUAL))
