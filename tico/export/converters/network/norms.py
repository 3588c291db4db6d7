"""Norms. Half floats are computed in float32, as PyTorch does."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tico.export.converters.spatial.images import along
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Dim, Value, ops
from tico.ir.dims import product

_HIDDEN_UPDATE = "it updates its running statistics in place; call .eval() first"


def _rows(g: Converting, x: Value, count: int) -> Value:
    """Flatten the last `count` axes into one."""
    return g.reshape(x, (*x.shape[: x.rank - count], product(x.shape[x.rank - count :])))


def _moments(g: Converting, x: Value, axes: Iterable[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, with their axes kept."""
    x, axes = g.widen(x), list(axes)
    mean = g.reduce(ops.MEAN, x, axes, keep_dims=True)
    return mean, g.reduce(ops.MEAN, g.op(ops.SQUARE, g.sub(x, mean)), axes, keep_dims=True)


def _inverse_deviation(g: Converting, variance: Value, eps: float) -> Value:
    return g.op(ops.RSQRT, g.add(g.widen(variance), eps))


def _as_results(g: Converting, values: Sequence[Value], first: int = 1) -> list[Value]:
    """Statistics in the types that PyTorch gives from result `first` on. Some of those are empty."""
    kinds = [kind for kind in g.results[first:] if kind is not None]
    return [
        g.full(kind.shape, 0, kind.dtype) if 0 in kind.shape else g.cast(g.reshape(value, kind.shape), kind.dtype)
        for value, kind in zip(values, kinds)
    ]


def _with_statistics(g: Converting, result: Value, rows: Value, eps: float) -> list[Any]:
    if not (g.wanted(1) or g.wanted(2)):
        return [result, None, None]
    require(rows.shape[-1] != 0, "an empty row has no mean")
    mean, variance = _moments(g, rows, [-1])
    return [result, *_as_results(g, [mean, _inverse_deviation(g, variance, eps)])]


def _row_norm(g: Converting, op: Any, count: int, eps: float, x: Value, *vectors: Value | None) -> Value:
    given = [value for value in (x, *vectors) if value]
    if any(value.dtype is not x.dtype for value in given):
        given = [g.cast(value, g.widen(x).dtype) for value in given]
    result = g.op(op, *(_rows(g, value, count) for value in given), epsilon=eps)
    return g.cast(g.reshape(result, x.shape), x.dtype)


@converts(aten.layer_norm.default)
def layer_norm(
    g: Converting, x: Value, shape: list[Dim], weight: Value | None, bias: Value | None, eps: float, cudnn: bool
) -> Value:
    if bias and not weight:
        weight = g.full(shape, 1, bias.dtype)
    return _row_norm(g, ops.LAYER_NORM, len(shape), eps, x, weight, bias)


@converts(aten.native_layer_norm.default)
def native_layer_norm(
    g: Converting, x: Value, shape: list[Dim], weight: Value | None, bias: Value | None, eps: float
) -> list[Any]:
    return _with_statistics(g, layer_norm(g, x, shape, weight, bias, eps, False), _rows(g, x, len(shape)), eps)


@converts(aten.rms_norm.default)
def rms_norm(g: Converting, x: Value, shape: list[Dim], weight: Value | None, eps: float | None) -> Value:
    epsilon = torch.finfo(g.widen(x).dtype.to_torch()).eps if eps is None else eps
    return _row_norm(g, ops.RMS_NORM, len(shape), epsilon, x, weight)


def _scale_and_shift(g: Converting, x: Value, scale: Value | None, shift: Value | None) -> Value:
    """Scale and shift `x` by a number for each channel."""
    dtype = x.dtype
    for op, vector in ((ops.MUL, scale), (ops.ADD, shift)):
        if vector:
            x = g.widen(x)
            x = g.op(op, x, along(g, g.cast(vector, x.dtype), 1, x.rank))
    return g.cast(x, dtype)


def _groups(g: Converting, x: Value, groups: Dim) -> Value:
    return g.reshape(x, (x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])))


@converts(aten.group_norm.default)
def group_norm(
    g: Converting, x: Value, groups: Dim, weight: Value | None, bias: Value | None, eps: float, cudnn: bool
) -> Value:
    normal = g.op(ops.LAYER_NORM, _groups(g, x, groups), epsilon=eps)
    return _scale_and_shift(g, g.reshape(normal, x.shape), weight, bias)


@converts(aten.native_group_norm.default)
def native_group_norm(
    g: Converting,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    pixels: Dim,
    groups: int,
    eps: float,
) -> list[Any]:
    planes = g.reshape(x, (batch, channels, pixels))
    result = g.reshape(group_norm(g, planes, groups, weight, bias, eps, False), x.shape)
    return _with_statistics(g, result, _groups(g, planes, groups), eps)


def _batch_norm(
    g: Converting,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    eps: float,
) -> tuple[Value, Value, Value]:
    """The result, and the mean and variance that it used."""
    if training:
        moments = _moments(g, x, [0, *range(2, x.rank)])
        mean, variance = (g.reshape(moment, x.shape[1:2]) for moment in moments)
    require(mean and variance, "it needs running statistics outside training")
    assert mean and variance
    scale = _inverse_deviation(g, variance, eps)
    scale = g.mul(scale, g.cast(weight, scale.dtype)) if weight else scale
    shift = g.sub(g.cast(bias, scale.dtype) if bias else 0, g.mul(g.cast(mean, scale.dtype), scale))
    return _scale_and_shift(g, x, scale, shift), mean, variance


@converts(aten._native_batch_norm_legit_functional.default)
def batch_norm_with_updates(
    g: Converting,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    result, mean, variance = _batch_norm(g, x, weight, bias, running_mean, running_var, training, eps)
    statistics = [mean, _inverse_deviation(g, variance, eps)]
    if running_mean and running_var and training:
        count = g.constant(x.shape[0] * product(x.shape[2:]), variance.dtype)
        unbiased = g.div(g.mul(variance, count), g.sub(count, 1))
        for old, new in ((running_mean, mean), (running_var, unbiased)):
            statistics.append(g.add(g.mul(g.cast(old, new.dtype), 1 - momentum), g.mul(new, momentum)))
    elif running_mean and running_var:
        statistics += [running_mean, running_var]
    return [result, *_as_results(g, statistics)]


@converts(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_eval(g: Converting, x: Value, *arguments: Any) -> list[Any]:
    weight, bias, mean, variance, momentum, eps = arguments
    return batch_norm_with_updates(g, x, weight, bias, mean, variance, False, momentum, eps)


@converts(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(g: Converting, x: Value, *arguments: Any) -> list[Any]:
    weight, bias, training, momentum, eps = arguments
    return batch_norm_with_updates(g, x, weight, bias, None, None, training, momentum, eps)


@converts(aten.batch_norm.default)
def batch_norm(g: Converting, x: Value, *arguments: Any) -> Value:
    weight, bias, mean, variance, training, _momentum, eps, _cudnn = arguments
    require(not (training and (mean or variance)), _HIDDEN_UPDATE)
    return _batch_norm(g, x, weight, bias, mean, variance, training, eps)[0]


@converts(aten.instance_norm.default)
def instance_norm(g: Converting, x: Value, *arguments: Any) -> Value:
    weight, bias, mean, variance, use_input_stats, _momentum, eps, cudnn = arguments
    if not use_input_stats:
        return _batch_norm(g, x, weight, bias, mean, variance, False, eps)[0]
    require(not (mean or variance), _HIDDEN_UPDATE)
    return group_norm(g, x, x.shape[1], weight, bias, eps, cudnn)


@converts(aten._weight_norm.default)
def weight_norm(g: Converting, direction: Value, length: Value, dim: int) -> Value:
    if direction.data and length.data:  # constant folding would not take a weight that is read twice
        return g.tensor(torch._weight_norm(direction.data.tensor(), length.data.tensor(), dim), direction.name)
    wide = g.widen(direction)
    axes = [axis for axis in range(wide.rank) if dim == -1 or axis != dim % wide.rank]
    norm = g.op(ops.SQRT, g.reduce(ops.SUM, g.op(ops.SQUARE, wide), axes, keep_dims=True))
    return g.cast(g.mul(wide, g.div(g.cast(length, wide.dtype), norm)), g.result.dtype)
