"""Operators that read at places that a tensor names."""

from tico.export.converters.promotion import with_axis
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Builder, Dim, DType, Value, ops


def is_mask(index: Value) -> bool:
    return index.dtype in (DType.BOOL, DType.UINT8)


def wrapped(g: Builder, index: Value, size: Dim) -> Value:
    """Resolve negative indices, which count from the end."""
    return g.select(g.less(index, 0), g.add(index, size), index)


def picks_of(indices: list[Value | None]) -> dict[int, Value]:
    """The indices of advanced indexing, by axis."""
    return {axis: item for axis, item in enumerate(indices) if item is not None}


def place_of_picks(axes: list[int]) -> int:
    """Neighbouring indices put their axes where they stood; separated ones put them first."""
    return axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


@converts(aten.embedding.default)
def embedding(g: Converting, table: Value, indices: Value, padding_idx: int, scale_grad: bool, sparse: bool) -> Value:
    return g.gather(table, indices, 0)  # the other arguments only shape gradients


@converts(aten.index_select.default)
def index_select(g: Converting, x: Value, dim: int, index: Value) -> Value:
    return g.reshape(g.gather(with_axis(g, x), with_axis(g, index), dim), g.result.shape)


@converts(aten.gather.default)
def gather(g: Converting, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    if 0 in index.shape:
        return g.full(g.result.shape, 0, x.dtype)
    x, index = with_axis(g, x), with_axis(g, index)
    axis = dim % x.rank
    x = g.slice(x, [0] * x.rank, [x.shape[i] if i == axis else size for i, size in enumerate(index.shape)])
    return g.reshape(g.op(ops.GATHER_ELEMENTS, x, index, axis=axis), g.result.shape)


@converts(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(g: Converting, x: Value, indices: list[Value | None]) -> Value:
    picks = picks_of(indices)
    require(not any(map(is_mask, picks.values())), "indexing by a mask gives a shape that depends on data")
    picks = {axis: wrapped(g, item, x.shape[axis]) for axis, item in picks.items()}
    axes = list(picks)
    if len(picks) == 1:
        return g.gather(x, picks[axes[0]], axes[0])
    shape = ops.broadcast_shapes(*(item.shape for item in picks.values()))
    dtype = max((item.dtype for item in picks.values()), key=lambda kind: kind.itemsize)
    coordinates = g.concat([g.unsqueeze(g.broadcast_to(g.cast(item, dtype), shape), -1) for item in picks.values()], -1)
    result = g.op(ops.GATHER_ND, g.transpose(x, axes + [i for i in range(x.rank) if i not in picks]), coordinates)
    picked, before = len(shape), place_of_picks(axes)
    return g.transpose(result, [*range(picked, picked + before), *range(picked), *range(picked + before, result.rank)])


@converts(aten.take.default)
def take(g: Converting, x: Value, index: Value) -> Value:
    return g.gather(g.reshape(x, [x.numel]), wrapped(g, index, x.numel), 0)


@converts(aten.one_hot.default)
def one_hot(g: Converting, x: Value, classes: Dim) -> Value:
    known = g.gather(g.iota(classes), x, 0)  # fails for a class out of range, as PyTorch does
    return g.cast(g.equal(g.unsqueeze(known, -1), g.iota(classes)), g.result.dtype)
