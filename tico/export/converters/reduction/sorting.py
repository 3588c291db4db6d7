"""Sorting, and what follows from an order. All of it is stable, and NaN is the largest."""

import math
from typing import Any

from tico.export.converters.promotion import as_numbers, is_nan, operand, promoted, with_axis
from tico.export.registry import Converting, aten, converts
from tico.ir import Builder, Dim, DType, Value, ops
from tico.ir.dims import product


def _rows(g: Builder, x: Value, dim: int) -> Value:
    return g.move_axis(with_axis(g, as_numbers(g, x)), dim, -1)


def rising(g: Builder, rows: Value) -> list[Value]:
    """Sort upwards by reversing around a descending sort. Negating would misplace NaN, and overflow an integer."""
    axis, count = rows.rank - 1, rows.shape[-1]
    values, places = g.node(ops.TOPK_V2, g.op(ops.REVERSE_V2, rows, axis=axis), k=count).outputs
    return [g.op(ops.REVERSE_V2, result, axis=axis) for result in (values, g.sub(count - 1, places))]


def _results(g: Converting, rows: list[Value], dim: int) -> list[Value]:
    return [
        g.cast(g.reshape(g.move_axis(value, -1, dim), result.shape), result.dtype)
        for value, result in zip(rows, g.results)
        if result
    ]


@converts(aten.topk.default)
def topk(g: Converting, x: Value, k: Dim, dim: int, largest: bool, sorted: bool = True) -> list[Value]:
    """The result is sorted even where `sorted` is false."""
    rows = _rows(g, x, dim)
    k = k if x.rank else 1
    if largest:
        return _results(g, list(g.node(ops.TOPK_V2, rows, k=k).outputs), dim)
    return _results(g, [g.narrow(value, -1, 0, k) for value in rising(g, rows)], dim)


@converts(aten.sort.default, aten.sort.stable)
def sort(g: Converting, x: Value, dim: int, descending: bool, *, stable: bool | None = None) -> list[Value]:
    return topk(g, x, x.shape[dim] if x.rank else 1, dim, descending)


@converts(aten.kthvalue.default)
def kthvalue(g: Converting, x: Value, k: Dim, dim: int, keepdim: bool) -> list[Value]:
    return _results(g, [g.narrow(value, -1, k - 1, 1) for value in rising(g, _rows(g, x, dim))], dim)


def _median(g: Converting, x: Value, dim: int | None, skip_nan: bool) -> Any:
    if dim is None:
        if 0 in x.shape and x.dtype.is_float:
            return g.constant(math.nan, x.dtype)
        return _median(g, g.reshape(x, [x.numel]), 0, skip_nan)[0]
    rows = _rows(g, x, dim)
    count = rows.shape[-1]
    numbers = g.sub(count, g.reduce(ops.SUM, g.cast(is_nan(g, rows), DType.INT32), [-1], keep_dims=True))
    middle = g.div(g.clamp(g.sub(numbers, 1), 0, None), 2)
    place = middle if skip_nan else g.select(g.less(numbers, count), numbers, middle)
    return _results(g, [g.op(ops.GATHER_ELEMENTS, value, place, axis=rows.rank - 1) for value in rising(g, rows)], dim)


@converts(aten.median.default, aten.median.dim)
def median(g: Converting, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(g, x, dim, skip_nan=False)


@converts(aten.nanmedian.default, aten.nanmedian.dim)
def nanmedian(g: Converting, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(g, x, dim, skip_nan=True)


@converts(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    g: Converting,
    sequence: Value,
    x: Any,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """A binary search, unrolled."""
    count, shape = int(sequence.shape[-1]), g.result.shape
    dtype = promoted(sequence, x)
    if sorter:
        sequence = g.op(ops.GATHER_ELEMENTS, sequence, sorter, axis=sequence.rank - 1)
    sequence, x = (as_numbers(g, operand(g, value, dtype)) for value in (sequence, x))
    x = g.reshape(x, [product(shape)]) if sequence.rank == 1 else x
    beyond = ops.GREATER if right or side == "right" else ops.GREATER_EQUAL
    low, high = g.full(x.shape, 0, DType.INT32), g.full(x.shape, count, DType.INT32)
    for _ in range(count.bit_length()):
        middle = g.clamp(g.div(g.add(low, high), 2), None, count - 1)
        goes_left = g.op(beyond, g.op(ops.GATHER_ELEMENTS, sequence, middle, axis=x.rank - 1), x)
        low = g.select(goes_left, low, g.clamp(g.add(middle, 1), None, high))
        high = g.select(goes_left, g.clamp(middle, low, None), high)
    return g.cast(g.reshape(low, shape), g.result.dtype)


@converts(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(g: Converting, x: Any, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(g, boundaries, x, out_int32=out_int32, right=right)
