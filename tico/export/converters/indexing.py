"""Operators that index with tensors."""

from tico.export.registry import Converting, aten, converts, require
from tico.ir import Value, ops


@converts(aten.embedding.default)
def embedding(g: Converting, table: Value, indices: Value, padding_idx: int, scale_grad: bool, sparse: bool) -> Value:
    return g.gather(table, indices, 0)  # the other arguments only shape gradients


@converts(aten.index_select.default)
def index_select(g: Converting, x: Value, dim: int, index: Value) -> Value:
    return g.reshape(g.gather(g.at_rank(x, max(x.rank, 1)), g.reshape(index, [index.numel]), dim), g.result.shape)


@converts(aten.gather.default)
def gather(g: Converting, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    x, index = (g.at_rank(value, max(value.rank, 1)) for value in (x, index))
    axis = dim % x.rank
    x = g.slice(x, [0] * x.rank, [x.shape[i] if i == axis else size for i, size in enumerate(index.shape)])
    return g.reshape(g.op(ops.GATHER_ELEMENTS, x, index, axis=axis), g.result.shape)


def wrapped(g: Converting, index: Value, size: object) -> Value:
    """With negative indices counted from the end."""
    return g.select(g.less(index, 0), g.add(index, size), index)  # type: ignore[arg-type]


@converts(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(g: Converting, x: Value, indices: list[Value | None]) -> Value:
    picks = {axis: item for axis, item in enumerate(indices) if item is not None}
    require(
        all(item.dtype.itemsize >= 4 for item in picks.values()),
        "indexing by a mask gives a shape that depends on data",
    )
    picks = {axis: wrapped(g, item, x.shape[axis]) for axis, item in picks.items()}
    axes = list(picks)
    if len(picks) == 1:
        return g.gather(x, picks[axes[0]], axes[0])
    shape = ops.broadcast_shapes(*(item.shape for item in picks.values()))
    dtype = max((item.dtype for item in picks.values()), key=lambda kind: kind.itemsize)
    coordinates = g.concat([g.unsqueeze(g.broadcast_to(g.cast(item, dtype), shape), -1) for item in picks.values()], -1)
    result = g.op(ops.GATHER_ND, g.transpose(x, axes + [i for i in range(x.rank) if i not in picks]), coordinates)
    # Neighbouring indices put their axes where they stood; separated ones put them first.
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    order = [*range(len(shape), len(shape) + before), *range(len(shape)), *range(len(shape) + before, result.rank)]
    return g.transpose(result, order)
