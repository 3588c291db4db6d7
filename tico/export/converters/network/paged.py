"""The operators of a paged cache, as torch knows them. `tico/ir/ops/paged.py` says what they compute."""

import torch
from torch import Tensor

from tico.export.registry import converts
from tico.ir import Builder, Value, ops
from tico.kernels import paged


@torch.library.custom_op("tico::paged_write", mutates_args=())
def paged_write(cache: Tensor, rows: Tensor, start: Tensor, pages: Tensor) -> Tensor:
    return paged.paged_write(cache, rows, start, pages).contiguous()


@torch.library.custom_op("tico::paged_attention", mutates_args=())
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    pages: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    chunk: int,
    cap: float,
) -> Tensor:
    mixed = paged.paged_attention(
        q, keys, values, start, pages, sinks, scale=scale, window=window, chunk=chunk, cap=cap
    )
    return mixed.contiguous()


paged_write.register_fake(lambda cache, *_: cache.new_empty(cache.shape))
paged_attention.register_fake(lambda q, keys, values, *_: q.new_empty((*q.shape[:3], values.shape[3])))


@converts(torch.ops.tico.paged_write.default)
def convert_write(g: Builder, cache: Value, rows: Value, start: Value, pages: Value) -> Value:
    return g.op(ops.PAGED_WRITE, cache, rows, start, pages)


@converts(torch.ops.tico.paged_attention.default)
def convert_attention(
    g: Builder,
    q: Value,
    keys: Value,
    values: Value,
    start: Value,
    pages: Value,
    sinks: Value | None,
    scale: float,
    window: int,
    chunk: int,
    cap: float,
) -> Value:
    operands = q, keys, values, start, pages, *([g.cast(sinks, q.dtype)] if sinks else [])
    return g.op(ops.PAGED_ATTENTION, *operands, scale=scale, window=window, chunk=chunk, cap=cap)
