"""Operators that move elements to places that a tensor names. Indices are never negative."""

from tico.ir.dims import Shape, surely_at_most
from tico.ir.dtypes import DType, Type
from tico.ir.graph import Node, Value
from tico.ir.ops.declare import builtin, common_dtype, declared, expect, expect_axes, same_shape, with_dim


def _expect_indices(indices: Value) -> None:
    expect(indices.dtype in (DType.INT32, DType.INT64), "indices are int32 or int64")


def _along_axis(node: Node) -> tuple[Value, tuple[int, ...]]:
    x, indices = node.inputs
    return indices, (x.static_shape[node.attrs["axis"]],)


def _coordinates(x: Value, indices: Value) -> tuple[Value, tuple[int, ...]]:
    return indices, x.static_shape[: indices.static_shape[-1]]


@declared(indices=_along_axis)
def GATHER(x: Value, indices: Value, *, axis: int, batch_dims: int = 0) -> Type:
    """`index_select` with indices of any rank. The first `batch_dims` axes of both operands run in step."""
    _expect_indices(indices)
    expect_axes(x, axis)
    expect(0 <= batch_dims <= axis and same_shape(x.shape[:batch_dims], indices.shape[:batch_dims]), "batches differ")
    return Type(x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1 :], x.dtype)


@declared(indices=lambda node: _coordinates(*node.inputs))
def GATHER_ND(x: Value, indices: Value) -> Type:
    """The last axis of `indices` holds coordinates in the leading axes of `x`."""
    _expect_indices(indices)
    expect(indices.rank > 0 and 0 < indices.shape[-1] <= x.rank, "the coordinates do not fit")
    return Type(indices.shape[:-1] + x.shape[int(indices.shape[-1]) :], x.dtype)


@declared(composite=True, indices=_along_axis)
def GATHER_ELEMENTS(x: Value, indices: Value, *, axis: int) -> Type:
    """`torch.gather`, where the operands have equal sizes on every other axis."""
    _expect_indices(indices)
    expect_axes(x, axis)
    expect(indices.rank == x.rank, "the ranks differ")
    expect(same_shape(with_dim(x.shape, axis, 0), with_dim(indices.shape, axis, 0)), "the shapes differ")
    return Type(indices.shape, x.dtype)


@declared(may_overflow=True, indices=lambda node: _coordinates(node.output, node.inputs[0]))
def SCATTER_ND(indices: Value, updates: Value, *, shape: Shape) -> Type:
    """Zeros, with `updates` added at the coordinates in the last axis of `indices`. Duplicates sum."""
    _expect_indices(indices)
    expect(indices.rank > 0 and 0 < indices.shape[-1] <= len(shape), "the coordinates do not fit")
    expect(same_shape(updates.shape, indices.shape[:-1] + shape[int(indices.shape[-1]) :]), "the updates do not fit")
    return Type(shape, updates.dtype)


@builtin
def DYNAMIC_UPDATE_SLICE(x: Value, update: Value, start: Value) -> Type:
    """`x` with the block at `start`, a vector of one index an axis, replaced. `start` is clamped to keep it inside."""
    _expect_indices(start)
    expect(update.rank == x.rank and start.shape == (x.rank,), "the ranks differ")
    expect(not any(surely_at_most(a + 1, b) for a, b in zip(x.shape, update.shape)), "the update is too large")
    return Type(x.shape, common_dtype(x, update))
