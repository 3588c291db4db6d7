"""Kernels that index with a tensor. An index out of range, a negative one too, is an error."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tico.errors import InputError
from tico.ir import ops
from tico.kernels.registry import kernel


def _check_range(indices: Tensor, size: int) -> None:
    if indices.numel():
        low, high = (int(bound) for bound in indices.aminmax())
        if low < 0 or high >= size:
            raise IndexError(f"index {low if low < 0 else high} is out of range for size {size}")


def _coordinates(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    columns = indices.long().unbind(-1)
    for column, size in zip(columns, shape):
        _check_range(column, size)
    return columns


@kernel(ops.GATHER)
def gather(x: Tensor, indices: Tensor, *, axis: int, batch_dims: int) -> Tensor:
    _check_range(indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    if not batch_dims:
        return x.index_select(axis, indices.reshape(-1)).reshape(shape)
    batch, outer, inner = (
        math.prod(part) for part in (x.shape[:batch_dims], x.shape[batch_dims:axis], x.shape[axis + 1 :])
    )
    picks = indices.long().reshape(batch, 1, math.prod(indices.shape[batch_dims:]), 1).expand(-1, outer, -1, inner)
    return x.reshape(batch, outer, x.shape[axis], inner).gather(2, picks).reshape(shape)


@kernel(ops.GATHER_ND)
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return x[_coordinates(indices, x.shape)]


@kernel(ops.GATHER_ELEMENTS)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, indices.long())


@kernel(ops.SCATTER_ND)
def scatter_nd(indices: Tensor, updates: Tensor, *, shape: Sequence[int]) -> Tensor:
    return updates.new_zeros(shape).index_put_(_coordinates(indices, shape), updates, accumulate=True)


def block_at(x: Tensor, shape: Sequence[int], start: Tensor) -> Tensor:
    """A view of `x`, from `start` or as near to it as fits."""
    for axis, (first, size, count) in enumerate(zip(start.tolist(), x.shape, shape)):
        if count != size:
            x = x.narrow(axis, min(max(first, 0), size - count), count)
    return x


@kernel(ops.DYNAMIC_UPDATE_SLICE)
def dynamic_update_slice(x: Tensor, update: Tensor, start: Tensor) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    block_at(result, update.shape, start).copy_(update)
    return result


@kernel(ops.TRIM)
def trim(x: Tensor, sizes: Tensor, *, axes: Sequence[int]) -> Tensor:
    for axis, size in enumerate(sizes.tolist()):
        x = x if size == -1 else x.narrow(axis, 0, size)
    return x


@kernel(ops.CHECK)
def check(x: Tensor, holds: Tensor, *, complaint: str) -> Tensor:
    if not holds:
        raise InputError(f"The model fails on these inputs. {complaint}")
    return x
