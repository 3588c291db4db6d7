"""Operators that combine elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tico.export.converters.promotion import as_numbers, overloads, with_axis
from tico.export.registry import Converting, aten, converts
from tico.ir import Builder, DType, Op, Value, ops
from tico.ir.dims import product

Axes = int | Sequence[int] | None

_OF_NOTHING = {ops.SUM: 0, ops.MEAN: math.nan, ops.REDUCE_PROD: 1, ops.REDUCE_ANY: False, ops.REDUCE_ALL: True}
_ON_BOOLEANS = {
    ops.SUM: ops.REDUCE_ANY,
    ops.REDUCE_MAX: ops.REDUCE_ANY,
    ops.REDUCE_PROD: ops.REDUCE_ALL,
    ops.REDUCE_MIN: ops.REDUCE_ALL,
}


def _axes(x: Value, dim: Axes) -> list[int]:
    """None, and an empty list, mean every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in dims] if x.rank else []


def _reduce(g: Builder, op: Op, x: Value, dim: Axes, keepdim: bool) -> Value:
    axes = _axes(x, dim)
    op = _ON_BOOLEANS.get(op, op) if x.dtype is DType.BOOL else op
    result = g.reduce(op, x, axes, keepdim)
    return g.full(result.shape, _OF_NOTHING[op], x.dtype) if 0 in x.shape and op in _OF_NOTHING else result


def _reduction(op: Op) -> Callable[..., Value]:
    def convert(g: Converting, x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
        return _reduce(g, op, g.cast(x, g.result.dtype), dim, keepdim)

    return convert


def _truth(op: Op) -> Callable[..., Value]:
    def convert(g: Converting, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
        truths = g.cast(x, DType.BOOL)
        # Unlike the other reductions, these take an empty list for no axis.
        return g.cast(truths if dim == [] else _reduce(g, op, truths, dim, keepdim), g.result.dtype)

    return convert


def _position(op: Op) -> Callable[..., Value]:
    def convert(g: Converting, x: Value, dim: int | None, keepdim: bool) -> Value:
        x = as_numbers(g, g.reshape(x, [x.numel]) if dim is None else with_axis(g, x))
        return g.reshape(g.op(op, x, axis=(dim or 0) % x.rank), g.result.shape)

    return convert


def _extreme(op: Op, position: Op) -> Callable[..., list[Value]]:
    return lambda g, x, dim, keepdim: [_reduce(g, op, x, dim, keepdim), _position(position)(g, x, dim, keepdim)]


for _names, _converter in {
    "sum sum.dim_IntList": _reduction(ops.SUM),
    "mean mean.dim": _reduction(ops.MEAN),
    "prod prod.dim_int": _reduction(ops.REDUCE_PROD),
    "amax max": _reduction(ops.REDUCE_MAX),
    "amin min": _reduction(ops.REDUCE_MIN),
    "any any.dim any.dims": _truth(ops.REDUCE_ANY),
    "all all.dim all.dims": _truth(ops.REDUCE_ALL),
    "argmax": _position(ops.ARG_MAX),
    "argmin": _position(ops.ARG_MIN),
}.items():
    converts(*overloads(_names))(_converter)

converts(aten.max.dim)(_extreme(ops.REDUCE_MAX, ops.ARG_MAX))
converts(aten.min.dim)(_extreme(ops.REDUCE_MIN, ops.ARG_MIN))


def _moments(g: Builder, x: Value, dim: Axes, correction: Any, keepdim: bool) -> list[Value]:
    """The variance and the mean, in float32 for half floats."""
    x = g.widen(x)
    mean = _reduce(g, ops.MEAN, x, dim, True)
    centred = g.sub(x, mean)
    squares = g.mul(centred, centred)
    if correction == 0:
        variance = _reduce(g, ops.MEAN, squares, dim, keepdim)
    else:
        count = g.constant(product(x.shape[axis] for axis in _axes(x, dim)), x.dtype)
        freedom = g.clamp(g.sub(count, 1 if correction is None else correction), 0, None)
        variance = g.div(_reduce(g, ops.SUM, squares, dim, keepdim), freedom)
    return [variance, g.reshape(mean, variance.shape)]


@converts(aten.var_mean.correction)
def var_mean(g: Converting, x: Value, dim: Axes, *, correction: Any, keepdim: bool) -> list[Value]:
    return [g.cast(value, x.dtype) for value in _moments(g, x, dim, correction, keepdim)]


@converts(aten.var.correction, aten.var.dim)
def var(g: Converting, x: Value, dim: Axes, correction: Any, keepdim: bool) -> Value:
    """`unbiased` is a correction of 0 or 1."""
    return g.cast(_moments(g, x, dim, correction, keepdim)[0], x.dtype)


@converts(aten.std.correction, aten.std.dim)
def std(g: Converting, x: Value, dim: Axes, correction: Any, keepdim: bool) -> Value:
    return g.cast(g.op(ops.SQRT, _moments(g, x, dim, correction, keepdim)[0]), x.dtype)


def _norm(g: Builder, x: Value, order: float, dim: Axes, keepdim: bool) -> Value:
    wide = g.widen(x)

    def total(terms: Value) -> Value:
        return _reduce(g, ops.SUM, terms, dim, keepdim)

    if order == 2:
        result = g.op(ops.SQRT, total(g.mul(wide, wide)))
    elif order == 0:
        result = total(g.cast(g.binary(ops.NOT_EQUAL, wide, 0), wide.dtype))
    elif math.isinf(order) and 0 not in x.shape:
        result = _reduce(g, ops.REDUCE_MAX if order > 0 else ops.REDUCE_MIN, g.op(ops.ABS, wide), dim, keepdim)
    elif math.isinf(order):
        result = total(wide)
    else:
        result = g.binary(ops.POW, total(g.binary(ops.POW, g.op(ops.ABS, wide), order)), 1 / order)
    return g.cast(result, x.dtype)


@converts(aten.linalg_vector_norm.default)
def vector_norm(g: Converting, x: Value, order: float, dim: Axes, keepdim: bool, *, dtype: DType | None) -> Value:
    return _norm(g, g.cast(x, g.result.dtype), order, dim, keepdim)


@converts(aten.dist.default)
def dist(g: Converting, a: Value, b: Value, order: float) -> Value:
    return _norm(g, g.sub(g.cast(a, g.result.dtype), g.cast(b, g.result.dtype)), order, None, False)


@converts(aten._cdist_forward.default)
def cdist(g: Converting, a: Value, b: Value, order: float, compute_mode: int | None) -> Value:
    """`compute_mode` only chooses between two ways to the same distances."""
    return _norm(g, g.sub(g.unsqueeze(a, -2), g.unsqueeze(b, -3)), order, -1, False)


@converts(aten._pdist_forward.default)
def pdist(g: Converting, x: Value, order: float) -> Value:
    first, second = (g.gather(x, g.constant(rows, DType.INT32), 0) for rows in np.triu_indices(int(x.shape[0]), 1))
    return _norm(g, g.sub(first, second), order, -1, False)


@converts(aten._softmax.default, aten.softmax.int)
def softmax(g: Converting, x: Value, dim: int, half_to_float_or_dtype: Any) -> Value:
    return g.on_last_axis(ops.SOFTMAX, g.cast(x, g.result.dtype), dim)


@converts(aten._log_softmax.default, aten.log_softmax.int)
def log_softmax(g: Converting, x: Value, dim: int, half_to_float_or_dtype: Any) -> Value:
    return g.on_last_axis(ops.LOG_SOFTMAX, g.cast(x, g.result.dtype), dim)
