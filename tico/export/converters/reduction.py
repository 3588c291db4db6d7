"""Operators that combine elements along axes."""

from collections.abc import Callable

from tico.export.registry import Converting, aten, converts
from tico.ir import DType, Op, Value, ops


def _reduction(op: Op) -> Callable[..., Value]:
    def convert(
        g: Converting,
        x: Value,
        dim: int | list[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: DType | None = None,
    ) -> Value:
        axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
        return g.reduce(op, g.cast(x, g.result.dtype), axes, keepdim)

    return convert


converts(aten.sum.dim_IntList)(_reduction(ops.SUM))
converts(aten.mean.dim, aten.mean.default)(_reduction(ops.MEAN))
converts(aten.amax.default)(_reduction(ops.REDUCE_MAX))
converts(aten.amin.default)(_reduction(ops.REDUCE_MIN))
converts(aten.any.dim, aten.any.default)(_reduction(ops.REDUCE_ANY))


@converts(aten._softmax.default)
def softmax(g: Converting, x: Value, dim: int, half_to_float: bool) -> Value:
    return g.on_last_axis(ops.SOFTMAX, g.cast(x, g.result.dtype), dim)


@converts(aten._log_softmax.default)
def log_softmax(g: Converting, x: Value, dim: int, half_to_float: bool) -> Value:
    return g.on_last_axis(ops.LOG_SOFTMAX, g.cast(x, g.result.dtype), dim)


@converts(aten.cumsum.default)
def cumsum(g: Converting, x: Value, dim: int, *, dtype: DType | None) -> Value:
    x = g.cast(x, g.result.dtype)
    return g.op(ops.CUMSUM, x, axis=dim % x.rank) if x.rank else x
