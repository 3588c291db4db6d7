"""Operators that read a tensor's memory. A Graph has none, so the strides that PyTorch traced say what lies where."""

from typing import Any

import numpy as np

from tico.export.converters.indexing.writing import replaced
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Dim, DType, Value
from tico.ir.dims import product


def _traced(g: Converting) -> Any:
    return g.call.all_input_nodes[0].meta["val"]


def _addresses(shape: Any, strides: Any, offset: Any) -> np.ndarray:
    require(all(isinstance(n, int) for n in (*shape, *strides, offset)), "it needs fixed sizes and strides")
    addresses = np.array(offset, np.int64)
    for size, stride in zip(shape, strides):
        addresses = np.add.outer(addresses, np.arange(size) * stride)
    return np.ravel(addresses)


def _places(g: Converting, size: list[Dim], stride: list[Dim], offset: Dim | None) -> Value:
    """For each element of the view, its place in the flattened operand."""
    traced = _traced(g)
    held = _addresses(traced.shape, traced.stride(), traced.storage_offset())
    wanted = _addresses(size, stride, traced.storage_offset() if offset is None else offset)
    require(np.isin(wanted, held).all(), "it reads memory outside its operand; apply it to the whole tensor")
    order = np.argsort(held, kind="stable")
    return g.constant(order[np.searchsorted(held[order], wanted)], DType.INT32)


@converts(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(g: Converting, x: Value, size: list[Dim], stride: list[Dim], offset: Dim | None) -> Value:
    flat, places = g.reshape(x, [x.numel]), _places(g, size, stride, offset)
    assert places.data
    numbers = places.data.array()
    if numbers.size and (np.diff(numbers) == 1).all():
        return g.reshape(g.narrow(flat, 0, int(numbers[0]), numbers.size), size)
    return g.reshape(g.gather(flat, places, 0), size)


@converts(aten.as_strided_scatter.default)
def as_strided_scatter(
    g: Converting, x: Value, new: Value, size: list[Dim], stride: list[Dim], offset: Dim | None
) -> Value:
    flat, updates = (g.reshape(g.cast(value, x.dtype), [value.numel]) for value in (x, new))
    return g.reshape(replaced(g, flat, 0, _places(g, size, stride, offset), updates), x.shape)


@converts(aten.resize.default, aten.resize_as.default)
def resize(g: Converting, x: Value, size: Any, *, memory_format: Any) -> Value:
    """Elements that it adds are left open by PyTorch, and are zeros here."""
    traced, count = _traced(g), product(g.result.shape)
    require(traced.is_contiguous() and g.call.meta["val"].is_contiguous(), "it needs contiguous tensors")
    flat = g.reshape(x, [x.numel])
    if count <= x.numel:
        return g.reshape(g.narrow(flat, 0, 0, count), g.result.shape)
    require(traced.untyped_storage().nbytes() == traced.nbytes, "it reads memory outside its operand")
    return g.reshape(g.concat([flat, g.full([count - x.numel], 0, x.dtype)], 0), g.result.shape)
