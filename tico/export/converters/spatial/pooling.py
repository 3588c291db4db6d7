"""Pools in one, two and three dimensions. Those that Circle has no builtin for gather their windows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tico.export.converters.spatial.images import along, gather_table, on_planes, pad_or_crop, per_axis
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Dim, DType, Op, Value, ops
from tico.ir.dims import bounds, is_static, maximum, product


class PoolAxis(NamedTuple):
    """How a pool moves along one axis."""

    taps: int = 1
    step: int = 1
    gap: int = 1
    pad: int = 0
    overhang: Dim = 0
    """How far `ceil_mode` lets the last window reach past the padding."""


class Taps(NamedTuple):
    """For one axis, [windows, taps]: the pixels that each window reads, and which of its taps count.

    A tap that does not count repeats the window's first pixel.
    """

    pixels: Value
    counts: Value


def _spatial_rank(g: Converting) -> int:
    """The number of spatial axes, from the operator's name, as in avg_pool2d."""
    return int(str(g.call.target).partition("pool")[2][0])


def _windows(
    g: Converting, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> list[PoolAxis]:
    count = _spatial_rank(g)
    numbers = (per_axis(item, count) for item in (kernel, stride or kernel, dilation, padding))
    windows = []
    for old, new, taps, step, gap, pad in zip(x.shape[-count:], g.result.shape[-count:], *numbers):
        reach = (new - 1) * step + gap * (taps - 1) + 1
        windows.append(PoolAxis(taps, step, gap, pad, maximum(reach - old - 2 * pad, 0) if ceil else 0))
    return windows


def _pool(g: Converting, op: Op, x: Value, windows: Sequence[PoolAxis]) -> Value:
    def apply(image: Value, *given: PoolAxis | None) -> Value:
        sides = [side or PoolAxis() for side in given]
        if all(side == PoolAxis() for side in sides):
            return image
        taps, steps, gaps, _, _ = zip(*sides)
        padding = tuple((side.pad, side.pad + side.overhang) for side in sides)
        dilation = {"dilation": gaps} if op is ops.MAX_POOL_2D else {}
        return g.op(op, image, kernel=taps, stride=steps, padding=padding, **dilation)

    twice_rounded = len(windows) == 3 and op is ops.AVERAGE_POOL_2D
    return g.cast(on_planes(g, g.widen(x) if twice_rounded else x, windows, apply), x.dtype)


def _tables(g: Converting, x: Value, windows: Sequence[PoolAxis]) -> list[Taps]:
    tables = []
    for old, new, window in zip(x.shape[-len(windows) :], g.result.shape[-len(windows) :], windows):
        require(window.pad == 0 or bounds(old)[0] >= window.gap, "a window may hold nothing but padding")
        starts = g.unsqueeze(g.sub(g.mul(g.iota(new), window.step), window.pad), 1)
        pixels = g.add(starts, g.mul(g.iota(window.taps), window.gap))
        inside = g.binary(ops.LOGICAL_AND, g.greater(pixels, -1), g.less(pixels, old))
        first = g.binary(ops.MAXIMUM, starts, g.binary(ops.FLOOR_MOD, starts, window.gap))
        tables.append(Taps(g.select(inside, pixels, first), inside))
    return tables


def _adaptive_tables(g: Converting, x: Value, count: int) -> list[Taps]:
    tables = []
    for old, new in zip(x.shape[-count:], g.result.shape[-count:]):
        scaled = g.unsqueeze(g.mul(g.iota(new), old), 1)
        starts = g.binary(ops.FLOOR_DIV, scaled, new)
        ends = g.binary(ops.FLOOR_DIV, g.add(scaled, old + new - 1), new)
        pixels = g.add(starts, g.iota((old + 2 * new - 2) // new))
        inside = g.less(pixels, ends)
        tables.append(Taps(g.select(inside, pixels, starts), inside))
    return tables


def _even_windows(g: Converting, x: Value, count: int) -> list[PoolAxis] | None:
    """An adaptive pool as a plain one, where its windows are alike and evenly spaced."""
    sizes = tuple(zip(x.shape[-count:], g.result.shape[-count:]))
    if not is_static(sizes):
        return None
    windows = []
    for old, new in ((int(old), int(new)) for old, new in sizes):
        spans = [(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]
        taps, step = spans[0][1], max(old // new, 1)
        if spans != [(i * step, i * step + taps) for i in range(new)]:
            return None
        windows.append(PoolAxis(taps, step))
    return windows


def _largest(g: Converting, x: Value, tables: Sequence[Taps]) -> Value:
    for axis, table in enumerate(tables, x.rank - len(tables)):
        x = g.reduce(ops.REDUCE_MAX, gather_table(g, x, table.pixels, axis), [axis + 1])
    return x


def _places_of_largest(g: Converting, x: Value, tables: Sequence[Taps]) -> Value:
    """The indices of a max pool, as PyTorch picks them: a window's last NaN, or else its first maximum."""
    first_axis = x.rank - len(tables)
    total = product(x.shape[first_axis:])
    places = g.broadcast_to(g.reshape(g.iota(total), x.shape[first_axis:]), x.shape)
    for axis, table in reversed(list(enumerate(tables, first_axis))):
        values, candidates = (gather_table(g, item, table.pixels, axis) for item in (x, places))
        x = g.reduce(ops.REDUCE_MAX, values, [axis + 1])
        wins = g.equal(values, g.unsqueeze(x, axis + 1))
        places = g.reduce(ops.REDUCE_MIN, g.select(wins, candidates, total), [axis + 1])
        if x.dtype.is_float:
            last_nan = g.reduce(ops.REDUCE_MAX, g.select(g.equal(values, values), -1, candidates), [axis + 1])
            has_nan = g.greater(last_nan, -1)
            x, places = g.select(has_nan, math.nan, x), g.select(has_nan, last_nan, places)
    return g.cast(places, DType.INT64)


def _sums(g: Converting, x: Value, tables: Sequence[Taps]) -> tuple[Value, Value]:
    """The sum of each window, and how many pixels it has."""
    sizes = g.constant(1, x.dtype)
    for axis, table in enumerate(tables, x.rank - len(tables)):
        counts = g.reshape(table.counts, (*table.counts.shape, *[1] * (x.rank - 1 - axis)))
        x = g.reduce(ops.SUM, g.select(counts, gather_table(g, x, table.pixels, axis), 0), [axis + 1])
        sizes = g.mul(sizes, along(g, g.reduce(ops.SUM, g.cast(table.counts, x.dtype), [1]), axis, x.rank))
    return x, sizes


def _empty_result(g: Converting) -> Value | None:
    return g.full(g.result.shape, 0, g.result.dtype) if 0 in g.result.shape else None


@converts(aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
def max_pool(g: Converting, x: Value, *geometry: Any) -> Value:
    windows = _windows(g, x, *geometry)
    return _pool(g, ops.MAX_POOL_2D, x, windows) if x.dtype.is_float else _largest(g, x, _tables(g, x, windows))


@converts(aten.max_pool1d_with_indices.default)
@converts(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool_with_indices(g: Converting, x: Value, *geometry: Any) -> list[Value | None]:
    places = _places_of_largest(g, x, _tables(g, x, _windows(g, x, *geometry))) if g.wanted(1) else None
    return [max_pool(g, x, *geometry), places]


@converts(aten.avg_pool1d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    g: Converting,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Value:
    windows = _windows(g, x, kernel, stride, padding, 1, ceil_mode)
    if divisor is not None:
        x = pad_or_crop(g, x, [(window.pad, window.pad + window.overhang) for window in windows])
        windows = [window._replace(pad=0, overhang=0) for window in windows]
    elif count_include_pad:
        x = pad_or_crop(g, x, [(window.pad, window.pad) for window in windows])
        windows = [window._replace(pad=0) for window in windows]
    if not x.dtype.is_float:
        sums, sizes = _sums(g, x, _tables(g, x, windows))
        return g.div(sums, divisor or sizes)
    if divisor is None:
        return _pool(g, ops.AVERAGE_POOL_2D, x, windows)
    means = _pool(g, ops.AVERAGE_POOL_2D, g.widen(x), windows)
    return g.cast(g.mul(means, math.prod(window.taps for window in windows) / divisor), x.dtype)


@converts(aten.adaptive_avg_pool1d.default, aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
@converts(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(g: Converting, x: Value, size: list[Dim]) -> Value:
    count = _spatial_rank(g)
    require(x.dtype.is_float, "it takes floats")
    if empty := _empty_result(g):
        return empty
    changed = [axis for axis in range(-count, 0) if x.shape[axis] != g.result.shape[axis]]
    if all(g.result.shape[axis] == 1 for axis in changed):
        return g.reduce(ops.MEAN, x, changed, keep_dims=True)
    if windows := _even_windows(g, x, count):
        return _pool(g, ops.AVERAGE_POOL_2D, x, windows)
    return g.cast(g.div(*_sums(g, g.widen(x), _adaptive_tables(g, x, count))), x.dtype)


@converts(aten.adaptive_max_pool1d.default, aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(g: Converting, x: Value, size: list[Dim]) -> list[Value | None]:
    count = _spatial_rank(g)
    if empty := _empty_result(g):
        return [empty, g.cast(empty, DType.INT64)]
    if all(side == 1 for side in g.result.shape[-count:]):
        values = g.reduce(ops.REDUCE_MAX, x, range(-count, 0), keep_dims=True)
    elif x.dtype.is_float and (windows := _even_windows(g, x, count)):
        values = _pool(g, ops.MAX_POOL_2D, x, windows)
    else:
        values = _largest(g, x, _adaptive_tables(g, x, count))
    return [values, _places_of_largest(g, x, _adaptive_tables(g, x, count)) if g.wanted(1) else None]
