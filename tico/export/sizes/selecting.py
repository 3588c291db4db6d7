"""Converters of the operators whose result has a new count as a size. They do not look at PyTorch's result."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tico.export.converters.indexing.gather import index as index_by_places
from tico.export.converters.indexing.gather import is_mask, picks_of
from tico.export.converters.indexing.scatter import index_put as put_by_places
from tico.export.converters.indexing.writing import hits
from tico.export.converters.movement import slice_start
from tico.export.converters.movement import split as split_in_order
from tico.export.converters.promotion import as_numbers, overloads
from tico.export.converters.reduction.sorting import rising
from tico.export.registry import CONVERTERS, Function, aten, converts, require
from tico.export.sizes.counts import Counting, is_counted
from tico.export.sizes.padder import UNEQUAL
from tico.ir import Dim, DType, Value, ops
from tico.ir.dims import ceildiv, maximum, minimum, product

_SELECTING: dict[Any, Callable[..., Any]] = {}
_END = 2**62
"""From here on, a slice's end means that it has none."""


def _selects(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for operator in overloads(names):
            _SELECTING[operator] = function
            CONVERTERS.setdefault(operator, function)
        return function

    return register


def selecting_converter(call: fx.Node) -> Callable[..., Any] | None:
    if call.target not in _SELECTING:
        return None
    if call.target is aten.slice.Tensor:
        x, *ends = (getattr(item, "meta", {}).get("val") for item in call.args)
        is_selecting = any(free_unbacked_symbols(each) for each in (x.shape, *ends) if each is not None)  # type: ignore[union-attr]
    elif call.target is aten.index.Tensor:
        indices = (index.meta["val"] for index in call.args[1] if index is not None)  # type: ignore[union-attr]
        is_selecting = any(isinstance(x, Tensor) and x.dtype.itemsize == 1 for x in indices)
    else:
        is_selecting = True
    return _SELECTING[call.target] if is_selecting else None


def _places(g: Counting, mask: Value) -> tuple[Value, Value]:
    """The places of the true elements in the flattened mask, and their count.

    Each goes to its rank among them. The last fills the rest, so that padding holds numbers like the selected ones.
    """
    flags = g.cast(g.reshape(g.cast(mask, DType.BOOL), [mask.numel]), DType.INT32)
    if 0 in mask.shape:
        return flags, g.constant(0, DType.INT32)
    places = g.mul(g.iota(mask.numel), flags)
    last = g.reduce(ops.REDUCE_MAX, g.pad(places, [(int(is_counted(mask.shape)), 0)]), [0])
    ranks = g.unsqueeze(g.clamp(g.sub(g.op(ops.CUMSUM, flags, axis=0), 1), 0, None), 1)
    gaps = g.op(ops.SCATTER_ND, ranks, g.mul(g.sub(places, last), flags), shape=(mask.numel,))
    return g.add(gaps, last), g.reduce(ops.SUM, flags, [0])


def true_places(g: Counting, mask: Value) -> Value:
    """An int32 vector with a count as its length."""
    if ("places", mask) not in g.known:
        places, count = _places(g, mask)
        g.known["places", mask] = g.narrow(places, 0, 0, 0 if 0 in mask.shape else g.counted(count, mask.numel))
    return g.known["places", mask]


def _coordinates(g: Counting, places: Value, shape: tuple[Dim, ...]) -> list[Value]:
    columns = []
    for size in shape[:0:-1]:
        divisor = g.constant(maximum(size, 1), DType.INT32)
        columns.append(g.binary(ops.FLOOR_MOD, places, divisor))
        places = g.binary(ops.FLOOR_DIV, places, divisor)
    return [places, *columns[::-1]][: len(shape)]


def _side_by_side(g: Counting, places: Value, shape: tuple[Dim, ...]) -> Value:
    columns = [g.unsqueeze(column, 1) for column in _coordinates(g, places, shape)]
    return g.cast(g.concat(columns, 1), DType.INT64) if columns else g.full((places.numel, 0), 0, DType.INT64)


@_selects("nonzero")
def nonzero(g: Counting, x: Value) -> Value:
    return _side_by_side(g, true_places(g, x), x.shape)


@converts(aten.nonzero_static.default)
def nonzero_static(g: Counting, x: Value, *, size: Dim, fill_value: int) -> Value:
    places, count = _places(g, x)
    places = g.narrow(g.pad(places, [(0, maximum(size - places.numel, 0))]), 0, 0, size)
    return g.select(g.unsqueeze(g.less(g.iota(size), count), 1), _side_by_side(g, places, x.shape), fill_value)


@_selects("masked_select")
def masked_select(g: Counting, x: Value, mask: Value) -> Value:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    return index(g, g.broadcast_to(x, shape), [g.broadcast_to(mask, shape)])


def _without_masks(g: Counting, x: Value, indices: list[Value | None]) -> list[Value | None]:
    """A mask stands for the coordinates of its true elements."""
    spelled: list[Value | None] = []
    for item in indices:
        if item is None or not is_mask(item):
            spelled.append(item)
        else:
            require(item.rank, "a mask without axes gives a rank that depends on data; use torch.where")
            covered = x.shape[len(spelled) : len(spelled) + item.rank]
            spelled += _coordinates(g, true_places(g, g.reshape(item, covered)), covered)
    return spelled


@_selects("index.Tensor")
def index(g: Counting, x: Value, indices: list[Value | None]) -> Value:
    (axis, mask), *others = picks_of(indices).items()
    if others:
        return index_by_places(g, x, _without_masks(g, x, indices))
    covered = x.shape[axis : axis + mask.rank]
    flat = g.reshape(x, (*x.shape[:axis], product(covered), *x.shape[axis + mask.rank :]))
    return g.gather(flat, true_places(g, g.reshape(mask, covered)), axis)


@converts(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(g: Counting, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    """One mask alone needs no places, only as many values as it has true elements."""
    (axis, first), *others = picks_of(indices).items()
    if not others and is_mask(first) and is_counted(given := values.shape[::-1][x.rank - axis - first.rank :][:1]):
        g.check_equal(given[0], true_places(g, first).numel, UNEQUAL)
    return put_by_places(g, x, _without_masks(g, x, indices) if others else indices, values, accumulate)


@_selects("slice.Tensor")
def slice_(g: Counting, x: Value, dim: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    """Python cuts a slice short at the ends, so even `x[i : i + 2]` has a count as its length."""
    size, is_open = x.shape[dim], end is None or (isinstance(end, int) and end >= _END)
    first, last = slice_start(start, size), size if is_open else slice_start(end, size)
    length = ceildiv(maximum(last - first, 0), step)
    if is_counted(length) and length != size:
        width = None if end is None or is_open else end - (0 if start is None else start)
        if ("length", length) not in g.known:
            most = minimum(width, size) if isinstance(width, int) and width >= 0 else size
            bound = minimum(g.upper(length), g.upper(ceildiv(most, step)))
            g.known["length", length] = g.counted(g.constant(length, DType.INT32), bound)
        length = g.known["length", length]
    return g.narrow(x, dim, first, length, step)


@converts(aten.split_with_sizes.default)
def split(g: Counting, x: Value, sizes: list[Dim], dim: int) -> list[Value]:
    if is_counted(tuple(sizes)):
        g.check_equal(sum(sizes), x.shape[dim], "the parts of a split do not add up to its tensor")
    return split_in_order(g, x, sizes, dim)


def _runs(g: Counting, flat: Value) -> list[Value]:
    """The first of each run of equal elements, for each element the number of its run, and the runs' lengths."""
    count = flat.numel
    before = g.narrow(g.pad(as_numbers(g, flat), [(1, 0)]), 0, 0, count)
    starts = g.op(ops.LOGICAL_OR, g.op(ops.NOT_EQUAL, as_numbers(g, flat), before), g.equal(g.iota(count), 0))
    firsts = g.gather(flat, true_places(g, starts), 0)
    runs = g.sub(g.op(ops.CUMSUM, g.cast(starts, DType.INT32), axis=0), 1)
    return [firsts, runs, g.narrow(hits(g, runs, count), 0, 0, firsts.numel)]


def _distinct(g: Counting, x: Value, parts: list[Value], with_inverse: bool, with_counts: bool) -> list[Value]:
    nothing = g.full((0,), 0, DType.INT64)
    inverse = g.cast(g.reshape(parts[1], x.shape), DType.INT64) if with_inverse else nothing
    return [g.cast(parts[0], x.dtype), inverse, g.cast(parts[2], DType.INT64) if with_counts else nothing]


@_selects("unique_consecutive")
def unique_consecutive(g: Counting, x: Value, with_inverse: bool, with_counts: bool, dim: int | None) -> list[Value]:
    require(dim is None or x.rank == 1, "it takes no dim; flatten the tensor, or compare rows with a mask")
    return _distinct(g, x, _runs(g, g.reshape(x, [x.numel])), with_inverse, with_counts)


@_selects("_unique2")
def unique(g: Counting, x: Value, sorted: bool, with_inverse: bool, with_counts: bool) -> list[Value]:
    values, places = rising(g, g.reshape(as_numbers(g, x), [x.numel]))
    firsts, runs, lengths = _runs(g, values)
    inverse = g.op(ops.SCATTER_ND, g.unsqueeze(places, 1), runs, shape=(x.numel,))
    return _distinct(g, x, [firsts, inverse, lengths], with_inverse, with_counts)
