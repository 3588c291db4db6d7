"""Operators that move elements to places that a tensor names."""

from __future__ import annotations

import math
from functools import partial, reduce

from tico.ir import Builder, DType, Value, ops
from tico.lowering.rules.axes import around
from tico.lowering.rules.integers import as_indices, require_int32
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.specs import BFLOAT16, LARGEST_BFLOAT16, ROW_MAJOR, TILE, TILE_SIZE
from tico.program.steps import DeviceTensor

_WIDEST_TABLE = 1 << 16  # ttnn.embedding holds whole rows in L1
_LONGEST_INDEX_ROW = 1 << 16  # so do ttnn.expand and ttnn.reshape
_SHORT_TABLE = 256  # ttnn.gather reads every row, which up to here costs less than several embeddings do


def _in_every_row(tt: Lowerer, indices: Value, size: int, rows: int) -> DeviceTensor:
    count = int(indices.numel)
    if rows > 1 and count > _LONGEST_INDEX_ROW:
        return tt.permute(tt.expand(as_indices(tt, indices, size, ROW_MAJOR, (count, 1)), [count, rows]), [1, 0])
    tensor = as_indices(tt, indices, size, ROW_MAJOR, (1, count))
    return tensor if rows == 1 else tt.expand(tensor, [rows, count])


@lowers(ops.GATHER, layout=ROW_MAJOR)
def embedding(tt: Lowerer, x: Value, indices: Value, *, axis: int, batch_dims: int) -> DeviceTensor | Value:
    require_int32(x)
    refuse_unless(not batch_dims, "ttnn.embedding takes one table for the whole batch")
    refuse_unless(tt.format(x) is BFLOAT16, "ttnn.embedding takes only bfloat16")
    g, (outer, size, inner) = tt.g, around(x, axis)
    refuse_unless(outer * inner <= _WIDEST_TABLE, "a row of the table does not fit in L1")
    if outer > 1:
        return _on_first_axis(g, x, indices, axis)
    return tt.embedding(_as_rows(tt, indices, size), tt.rows(x, shape=(size, inner)), layout=tt.preferred_layout)


def _as_rows(tt: Lowerer, indices: Value, size: int) -> DeviceTensor:
    count, last = int(indices.numel), (1, *indices.static_shape)[-1]
    keeps_rows = last >= TILE_SIZE if count > _LONGEST_INDEX_ROW else indices.rank == 2
    return as_indices(tt, indices, size, ROW_MAJOR, (count // last, last) if keeps_rows else (1, count))


def _on_first_axis(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    outer, size, inner = around(x, axis)
    table = g.reshape(g.transpose(g.reshape(x, _without_one(outer, size, inner)), _swap(inner)), (size, -1))
    picked = g.reshape(g.gather(table, indices, 0), _without_one(int(indices.numel), outer, inner))
    return g.transpose(picked, _swap(inner))


def _without_one(first: int, second: int, inner: int) -> tuple[int, ...]:
    return (first, second) if inner == 1 else (first, second, inner)


def _swap(inner: int) -> tuple[int, ...]:
    return (1, 0) if inner == 1 else (1, 0, 2)


@lowers(ops.GATHER)
def embedding_in_parts(tt: Lowerer, x: Value, indices: Value, *, axis: int, batch_dims: int) -> DeviceTensor | Value:
    """A constant table of 32-bit numbers is a sum of bfloat16 tables, of which only the rows asked for are read."""
    g, (outer, size, inner) = tt.g, around(x, axis)
    refuse_unless(x.data is not None and size > _SHORT_TABLE, "ttnn.gather reads such a table as quickly")
    refuse_unless(tt.result not in tt.formats.tested, "a bfloat16 table would lose NaN")
    refuse_unless(
        not batch_dims and outer * inner <= _WIDEST_TABLE, "ttnn.embedding takes one table whose rows fit in L1"
    )
    require_int32(x)
    if outer > 1:
        return _on_first_axis(g, x, indices, axis)
    parts = _bytes(g, x) if x.dtype.is_integer else _significands(g, x)
    rows = _as_rows(tt, indices, size)
    tables = (tt.rows(part, shape=(size, inner), dtype=BFLOAT16) for part in parts)
    return reduce(tt.add, (tt.tiles(tt.embedding(rows, table, layout=TILE), dtype=tt.format(x)) for table in tables))


def _significands(g: Builder, x: Value) -> list[Value]:
    """Floats that add up to `x` exactly, each with the 8 significant bits of a bfloat16."""
    count = {DType.BOOL: 1, DType.BFLOAT16: 1, DType.FLOAT16: 2}.get(x.dtype, 3)
    rest, parts = g.cast(x, DType.FLOAT32), []
    for _ in range(count - 1):
        # What is infinite or NaN is left whole for the last part.
        finite = g.select(g.less(g.op(ops.ABS, rest), math.inf), g.clamp(rest, -LARGEST_BFLOAT16, LARGEST_BFLOAT16), 0)
        parts.append(g.cast(g.cast(finite, DType.BFLOAT16), DType.FLOAT32))
        rest = g.sub(rest, parts[-1])
    return [*parts, rest]


def _bytes(g: Builder, x: Value) -> list[Value]:
    """Floats that add up to the integers `x` exactly: one for each byte that they need, of which the last is signed."""
    assert x.data is not None
    numbers = x.data.array()
    count = math.ceil(max(int(numbers.max()), -int(numbers.min()) - 1, 1).bit_length() / 8)
    rest, parts = g.cast(x, DType.INT64), []
    for place in range(1, count):
        parts.append(g.binary(ops.FLOOR_MOD, rest, 256**place))
        rest = g.sub(rest, parts[-1])
    return [g.cast(part, DType.FLOAT32) for part in (*parts, rest)]


@lowers(ops.GATHER)
def gather_in_rows(tt: Lowerer, x: Value, indices: Value, *, axis: int, batch_dims: int) -> DeviceTensor | Value:
    """ttnn.gather copies 32-bit numbers too, but works on the last axis and needs an index for each element."""
    require_int32(x)
    refuse_unless(not batch_dims, "each batch has its own indices")
    g, (outer, size, inner) = tt.g, around(x, axis)
    if inner > 1:
        rows = g.transpose(g.reshape(x, (outer, size, inner)), (0, 2, 1))
        return g.transpose(g.gather(rows, g.reshape(indices, (-1,)), 2), (0, 2, 1))
    return tt.gather(tt.tiles(x, shape=(outer, size)), -1, tt.tiles(_in_every_row(tt, indices, size, outer)))


@composes(ops.GATHER)
def gather_in_batches(g: Builder, x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    refuse_unless(batch_dims, "there are no batches")
    batch, (outer, size, inner) = math.prod(x.static_shape[:batch_dims]), around(x, axis)
    if outer == batch and inner > 1:  # whole rows, so one table serves
        firsts = g.unsqueeze(g.mul(g.iota(batch, indices.dtype), size), 1)
        return g.gather(g.reshape(x, (batch * size, inner)), g.add(g.reshape(indices, (batch, -1)), firsts), 0)
    places = g.reshape(indices, (batch, 1, -1, 1))
    places = g.broadcast_to(places, (batch, outer // batch, places.shape[2], inner))
    return g.op(ops.GATHER_ELEMENTS, g.reshape(x, (batch, -1, size, inner)), places, axis=2)


@lowers(ops.GATHER_ELEMENTS, layout=TILE)
def gather_elements(tt: Lowerer, x: Value, indices: Value, *, axis: int) -> DeviceTensor | Value:
    require_int32(x)
    g, (outer, size, inner) = tt.g, around(x, axis)
    if inner > 1:
        rows, places = (g.transpose(g.reshape(y, (outer, -1, inner)), (0, 2, 1)) for y in (x, indices))
        return g.transpose(g.op(ops.GATHER_ELEMENTS, rows, places, axis=2), (0, 2, 1))
    index = as_indices(tt, indices, size, TILE, (outer, indices.static_shape[axis]))
    return tt.gather(tt.tiles(x, shape=(outer, size)), -1, index)


def _flat_places(g: Builder, indices: Value, sizes: Sizes) -> Value:
    """For each set of coordinates, its place among the elements of a tensor of these sizes."""
    if len(sizes) == 1:
        return g.reshape(indices, (-1,))
    joined = indices.made_by(ops.CONCATENATION)
    if joined and joined.attrs["axis"] == indices.rank - 1 and len(joined.inputs) == len(sizes):
        columns = list(joined.inputs)
    else:
        columns = [g.narrow(indices, -1, axis, 1) for axis in range(len(sizes))]
    places = g.reshape(columns[0], (-1,))
    for column, size in zip(columns[1:], sizes[1:]):
        places = g.add(g.mul(places, size), g.reshape(column, (-1,)))
    return places


@composes(ops.GATHER_ND)
def gather_nd(g: Builder, x: Value, indices: Value) -> Value:
    sizes = x.static_shape[: indices.static_shape[-1]]
    return g.gather(g.reshape(x, (math.prod(sizes), -1)), _flat_places(g, indices, sizes), 0)


@lowers(ops.SCATTER_ND, layout=ROW_MAJOR)
def scatter_nd(tt: Lowerer, indices: Value, updates: Value, *, shape: Sizes) -> DeviceTensor:
    """ttnn.scatter_add works on the last axis, and needs an index for each element."""
    require_int32(updates)
    refuse_unless(updates.dtype.is_float or updates.dtype.itemsize >= 4, "ttnn.scatter_add takes no narrow integers")
    g, sizes = tt.g, shape[: indices.static_shape[-1]]
    size, inner = math.prod(sizes), math.prod(shape[len(sizes) :])
    index = _in_every_row(tt, _flat_places(g, indices, sizes), size, inner)
    source = g.transpose(g.reshape(updates, (-1, inner)), (1, 0))
    sums = tt.scatter_add(g.full((inner, size), 0, updates.dtype), -1, index, source)
    return sums if 1 in (inner, size) else tt.permute(sums, [1, 0])


@lowers(ops.DYNAMIC_UPDATE_SLICE, sharded=True)
def update_by_selecting(tt: Lowerer, x: Value, update: Value, start: Value) -> Value:
    """Spread the update over the whole tensor, and take it where the block lies."""
    g, inside = tt.g, []
    for axis, (size, count) in enumerate(zip(x.static_shape, update.static_shape)):
        if count != size:
            block = (start, axis, size, count)
            is_inside, nearest = tt.once(("block", *block), partial(_block, g, *block))
            inside.append(is_inside)
            if isinstance(nearest, Value):
                update = g.gather(update, nearest, axis)
    return g.select(reduce(partial(g.binary, ops.LOGICAL_AND), inside), update, x) if inside else update


def _block(g: Builder, start: Value, axis: int, size: int, count: int) -> tuple[Value, Value | int]:
    """For each place along an axis, whether it lies in the block, and the block's nearest place."""
    places = g.sub(g.iota(size, start.dtype), g.clamp(g.narrow(start, 0, axis, 1), 0, size - count))
    nearest = g.clamp(places, 0, count - 1) if count > 1 else 0
    return g.reshape(g.equal(places, nearest), (size, *[1] * (start.static_shape[0] - axis - 1))), nearest
