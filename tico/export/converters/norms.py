"""Norms."""

from typing import Any

import torch

from tico.export.registry import Converting, aten, converts
from tico.ir import Dim, Value, ops
from tico.ir.dims import product


def _rows(g: Converting, x: Value, count: int) -> Value:
    """With the last `count` axes as one."""
    return g.reshape(x, (*x.shape[: x.rank - count], product(x.shape[x.rank - count :])))


@converts(aten.layer_norm.default)
def layer_norm(
    g: Converting, x: Value, shape: list[Dim], weight: Value | None, bias: Value | None, eps: float, cudnn: bool
) -> Value:
    if bias and not weight:
        weight = g.full(shape, 1, x.dtype)
    operands = [_rows(g, g.cast(value, x.dtype), len(shape)) for value in (x, weight, bias) if value]
    return g.reshape(g.op(ops.LAYER_NORM, *operands, epsilon=eps), x.shape)


@converts(aten.rms_norm.default)
def rms_norm(g: Converting, x: Value, shape: list[Dim], weight: Value | None, eps: float | None) -> Value:
    operands = [_rows(g, g.cast(value, x.dtype), len(shape)) for value in (x, weight) if value]
    epsilon = torch.finfo(g.widen(x).dtype.to_torch()).eps if eps is None else eps
    return g.reshape(g.op(ops.RMS_NORM, *operands, epsilon=epsilon), x.shape)


def _by_channel(g: Converting, vector: Value, x: Value) -> Value:
    return g.reshape(g.cast(vector, x.dtype), (vector.numel, *[1] * (x.rank - 2)))


@converts(aten.group_norm.default)
def group_norm(
    g: Converting, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, cudnn: bool
) -> Value:
    rows = g.reshape(x, (x.shape[0], groups, product(x.shape[1:]) // groups))
    result = g.reshape(g.op(ops.LAYER_NORM, rows, epsilon=eps), x.shape)
    result = g.mul(result, _by_channel(g, weight, x)) if weight else result
    return g.add(result, _by_channel(g, bias, x)) if bias else result


@converts(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    g: Converting,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    momentum: float,
    eps: float,
) -> list[Any]:
    scale = g.op(ops.RSQRT, g.add(g.widen(var), eps))
    scale = g.mul(scale, g.widen(weight)) if weight else scale
    shift = g.sub(g.widen(bias) if bias else 0, g.mul(g.widen(mean), scale))
    return [g.add(g.mul(x, _by_channel(g, scale, x)), _by_channel(g, shift, x)), None, None]
