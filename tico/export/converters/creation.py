"""Operators that make a tensor. PyTorch's own result gives its shape and dtype."""

from typing import Any

import torch

from tico.export.registry import Converting, aten, converts
from tico.ir import Value, ops
from tico.ir.dims import is_static


@converts(aten.full.default, aten.full_like.default, aten.fill.Scalar)
def full(g: Converting, like: Any, number: Any, **options: Any) -> Value:
    return g.full(g.result.shape, number, g.result.dtype)


@converts(aten.scalar_tensor.default)
def scalar_tensor(g: Converting, number: Any, **options: Any) -> Value:
    return g.constant(number, g.result.dtype)


@converts(aten.arange.start_step)
def arange(g: Converting, start: Any, end: Any, step: Any, **options: Any) -> Value:
    if is_static((start, end, step)):
        return g.tensor(torch.arange(start, end, step, dtype=g.result.dtype.to_torch()))
    return g.cast(g.op(ops.RANGE, start=start, limit=end, delta=int(step)), g.result.dtype)
