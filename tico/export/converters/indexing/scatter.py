"""Operators that give a tensor with some of its elements changed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tico.export.converters.indexing.gather import is_mask, picks_of, place_of_picks, wrapped
from tico.export.converters.indexing.writing import along, checked, hits, is_run, reduced, replaced, replaced_run
from tico.export.converters.movement import diagonal_places, from_start, matrices_flat, slice_start
from tico.export.converters.promotion import combine, operand, overloads, with_axis
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Builder, Dim, DType, Value, ops
from tico.ir.builder import inverse
from tico.ir.dims import product

Write = Callable[[Builder, Value, int, Value, Value], Value]

_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _writer(how: str | None, include_self: bool = True) -> Write:
    return replaced if how is None else partial(reduced, how=_OLD_NAMES.get(how, how), include_self=include_self)


@converts(aten.slice_scatter.default)
def slice_scatter(g: Converting, x: Value, new: Value, dim: int, start: Dim | None, end: Any, step: Dim) -> Value:
    axis, new = dim % x.rank, g.cast(new, x.dtype)
    first, count = slice_start(start, x.shape[axis]), new.shape[axis]
    if step != 1:
        return replaced(g, x, axis, g.add(g.mul(g.iota(count), step), first), new)
    after = g.narrow(x, axis, first + count, x.shape[axis] - first - count)
    return g.concat([g.narrow(x, axis, 0, first), new, after], axis)


@converts(aten.select_scatter.default)
def select_scatter(g: Converting, x: Value, new: Value, dim: int, index: Dim) -> Value:
    return slice_scatter(g, x, g.unsqueeze(new, dim), dim, from_start(index, x.shape[dim]), None, 1)


@converts(aten.diagonal_scatter.default)
def diagonal_scatter(g: Converting, x: Value, new: Value, offset: int, dim1: int, dim2: int) -> Value:
    flat, order = matrices_flat(g, x, dim1, dim2)
    places = diagonal_places(g, new.shape[-1], offset, x.shape[dim2])
    flat = replaced(g, flat, flat.rank - 1, places, g.cast(new, x.dtype))
    return g.transpose(g.reshape(flat, [x.shape[axis] for axis in order]), inverse(order))


def _scatter(g: Builder, x: Value, dim: int, index: Value, new: Any, write: Write) -> Value:
    if 0 in index.shape:
        return x
    target, index = with_axis(g, x), with_axis(g, index)
    places = g.constant(0, DType.INT32)
    for axis, (size, count) in enumerate(zip(target.shape, index.shape)):
        chosen = axis == dim % target.rank
        places = g.add(g.mul(places, size), checked(g, index, size) if chosen else along(g, g.iota(count), index, axis))
    if isinstance(new, Value):
        updates = g.reshape(g.slice(with_axis(g, new), [0] * index.rank, index.shape), [index.numel])
    else:
        updates = g.constant(new, x.dtype)
    return g.reshape(write(g, g.reshape(x, [x.numel]), 0, g.reshape(places, [index.numel]), updates), x.shape)


@converts(*overloads("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two"))
def scatter(
    g: Converting, x: Value, dim: int, index: Value, new: Any, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    return _scatter(g, x, dim, index, new, _writer(reduce, include_self))


converts(aten.scatter_add.default)(partial(scatter, reduce="sum"))


def _by_index(g: Builder, x: Value, dim: int, index: Value, new: Value, write: Write) -> Value:
    target = with_axis(g, x)
    places = checked(g, with_axis(g, index), target.shape[dim])
    return g.reshape(write(g, target, dim % target.rank, places, new), x.shape)


@converts(aten.index_copy.default, aten.index_reduce.default)
def index_reduce(
    g: Converting, x: Value, dim: int, index: Value, new: Value, how: str | None = None, *, include_self: bool = True
) -> Value:
    if how is None and x.rank and x.dtype.is_float and x.dtype is not DType.FLOAT64 and is_run(index):
        return replaced_run(g, x, dim % x.rank, index, new)
    return _by_index(g, x, dim, index, new, _writer(how, include_self))


@converts(aten.index_add.default)
def index_add(g: Converting, x: Value, dim: int, index: Value, new: Value, *, alpha: Any) -> Value:
    return _by_index(g, x, dim, index, combine(g, ops.MUL, new, g.constant(alpha, x.dtype)), _writer("sum"))


@converts(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(g: Converting, x: Value, dim: int, index: Value, value: Any) -> Value:
    places = wrapped(g, index, with_axis(g, x).shape[dim])
    return _by_index(g, x, dim, places, operand(g, value, x.dtype), replaced)


def _in_turn(g: Builder, mask: Value, values: Value, axis: int) -> Value:
    """For each true element of a vector, the next of `values` along an axis."""
    taken = g.op(ops.CUMSUM, g.cast(mask, DType.INT32), axis=0)
    return g.gather(values, g.clamp(g.sub(taken, 1), 0, None), axis)


@converts(aten.masked_scatter.default)
def masked_scatter(g: Converting, x: Value, mask: Value, source: Value) -> Value:
    mask = g.broadcast_to(mask, g.result.shape)
    if 0 in source.shape:
        return g.broadcast_to(x, mask.shape)
    values = _in_turn(g, g.reshape(mask, [mask.numel]), g.reshape(source, [source.numel]), 0)
    return g.select(mask, g.reshape(values, mask.shape), x)


def _value_at_rank(g: Builder, values: Value, rank: int) -> Value:
    """An assigned value may have more leading ones than its target has axes."""
    return g.reshape(values, values.shape[values.rank - rank :]) if values.rank > rank else g.at_rank(values, rank)


def _put_by_mask(g: Builder, x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    if 0 in values.shape:
        return x
    flat = g.reshape(x, (*x.shape[:axis], mask.numel, *x.shape[axis + mask.rank :]))
    mask, values = g.reshape(g.cast(mask, DType.BOOL), [mask.numel]), _value_at_rank(g, values, flat.rank)
    if values.shape[axis] != 1:
        values = _in_turn(g, mask, values, axis)
    values = combine(g, ops.ADD, flat, values) if accumulate else values
    return g.reshape(g.select(along(g, mask, flat, axis), values, flat), x.shape)


def index_put(g: Converting, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    """A mask has to be the only index. `sizes.selecting` spells out any other."""
    picks, values = picks_of(indices), g.cast(values, x.dtype)
    axes = list(picks)
    if any(map(is_mask, picks.values())):
        return _put_by_mask(g, x, axes[0], picks[axes[0]], values, accumulate)

    places = g.constant(0, DType.INT32)
    for axis, index in picks.items():
        size = x.shape[axis]
        places = g.add(g.mul(places, size), checked(g, wrapped(g, index, size), size))
    # The indexed axes become one, which stands where the picked elements stand in `values`.
    at, others = place_of_picks(axes), [axis for axis in range(x.rank) if axis not in picks]
    order = [*others[:at], *axes, *others[at:]]
    moved = g.transpose(x, order)
    flat = _merged(g, moved, at, len(axes))
    values = _value_at_rank(g, values, len(others) + places.rank)
    if any(size != 1 for size in values.shape[at : at + places.rank]):
        values = g.broadcast_to(values, (*values.shape[:at], *places.shape, *values.shape[at + places.rank :]))
    write = _writer("sum" if accumulate else None)
    flat = write(g, flat, at, g.reshape(places, [places.numel]), _merged(g, values, at, places.rank))
    return g.transpose(g.reshape(flat, moved.shape), inverse(order))


def _merged(g: Builder, x: Value, first: int, count: int) -> Value:
    return g.reshape(x, (*x.shape[:first], product(x.shape[first : first + count]), *x.shape[first + count :]))


@converts(aten.put.default)
def put(g: Converting, x: Value, index: Value, values: Value, accumulate: bool) -> Value:
    flat, places, updates = (g.reshape(value, [value.numel]) for value in (x, index, values))
    return g.reshape(index_put(g, flat, [places], updates, accumulate), x.shape)


def _passed(g: Builder, bounds: Value, count: Dim) -> Value:
    """For each place below `count`, how many of `bounds` lie at or before it."""
    marks = hits(g, checked(g, bounds, count + 1), count + 1)
    return g.narrow(g.op(ops.CUMSUM, marks, axis=0), 0, 0, count)


@converts(aten.repeat_interleave.Tensor)
def repeat_interleave(g: Converting, repeats: Value, *, output_size: Dim) -> Value:
    """Without `output_size` the shape depends on data, and the call does not get here."""
    return g.cast(_passed(g, g.op(ops.CUMSUM, repeats, axis=0), output_size), g.result.dtype)


@converts(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    g: Converting,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Value | None]:
    require(not any(map(g.wanted, (1, 2, 3))), "only its first result is for inference")
    (bags, width), count = g.result.shape, indices.numel
    bag = g.sub(_passed(g, offsets, count), 1)
    if padding_idx >= 0:  # padding goes to a spare bag, as does whatever follows a last offset
        bag = g.select(g.equal(indices, padding_idx), bags, bag)
    rows = g.gather(table, indices, 0)
    rows = g.mul(rows, g.unsqueeze(weights, 1)) if weights else rows
    empty = g.full((bags + 1, width), 0, table.dtype)
    filled = reduced(g, empty, 0, bag, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return [g.narrow(filled, 0, 0, bags), None, None, None]
