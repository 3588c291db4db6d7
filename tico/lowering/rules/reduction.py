"""Operators that combine the elements along axes."""

from __future__ import annotations

from tico.ir import Builder, DType, Value, ops
from tico.lowering.rules.axes import MOST_AXES, around, merged, runs
from tico.lowering.rules.integers import narrowed
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.specs import INT32, ROW_MAJOR, TILE
from tico.program.steps import DeviceTensor

REDUCTIONS = {
    ops.SUM: "sum",
    ops.MEAN: "mean",
    ops.REDUCE_MAX: "max",
    ops.REDUCE_MIN: "min",
    ops.REDUCE_ANY: "max",
    ops.REDUCE_ALL: "min",
}
# ttnn.argmax holds a row in L1, and each core's result for every row.
_LONGEST_ARGMAX, _MOST_ARGMAX_ROWS = 1 << 16, 1 << 9
_MOST_PAIRS = 1 << 24


@lowers(*REDUCTIONS, layout=TILE)
def reduce(tt: Lowerer, x: Value, *, axes: Sizes, keep_dims: bool) -> DeviceTensor | Value:
    shape, dims = x.static_shape, list(axes)
    if x.numel == tt.result.numel:
        return x
    if x.rank == 4 and axes == (1, 2):  # an image, which a convolution leaves flattened
        shape, dims = (shape[0], 1, shape[1] * shape[2], shape[3]), [2]
    elif x.rank > MOST_AXES:
        groups = runs(shape, [axis in axes for axis in range(x.rank)])
        shape, dims = tuple(merged(shape, groups)), [place for place, group in enumerate(groups) if group[0] in axes]
    function = getattr(tt, REDUCTIONS[tt.node.op])
    return narrowed(tt, function(tt.tiles(x, shape=shape), dims, True, compute_kernel_config=tt.formats.compute))


@composes(ops.REDUCE_PROD)
def product(g: Builder, x: Value, *, axes: Sizes, keep_dims: bool) -> Value:
    """By multiplying halves: ttnn.prod takes no integers, and has been wrong over tile padding."""
    for axis in axes:
        while (size := x.static_shape[axis]) > 1:
            half = size // 2
            products = g.mul(g.narrow(x, axis, 0, half), g.narrow(x, axis, half, half))
            x = g.concat([products, g.narrow(x, axis, size - 1, 1)], axis) if size % 2 else products
    return x


@lowers(ops.CUMSUM, layout=TILE)
def cumsum(tt: Lowerer, x: Value, *, axis: int) -> DeviceTensor:
    if x.rank > MOST_AXES:
        return narrowed(tt, tt.cumsum(tt.tiles(x, shape=around(x, axis)), 1))
    return narrowed(tt, tt.cumsum(x, axis))


@lowers(ops.ARG_MAX, layout=ROW_MAJOR)
def arg_max(tt: Lowerer, x: Value, *, axis: int, dtype: DType) -> DeviceTensor:
    rows, size = int(tt.result.numel), x.static_shape[axis]
    refuse_unless(size <= _LONGEST_ARGMAX and rows <= _MOST_ARGMAX_ROWS, "ttnn.argmax would not fit in L1")
    return tt.argmax(tt.rows(tt.g.move_axis(x, axis, -1), shape=(rows, size)), -1)


@composes(ops.ARG_MAX)
def first_of_the_largest(g: Builder, x: Value, *, axis: int, dtype: DType) -> Value:
    size = x.static_shape[axis]
    is_largest = g.equal(x, g.reduce(ops.REDUCE_MAX, x, [axis], keep_dims=True))
    if x.dtype.is_float:
        is_largest = g.binary(ops.LOGICAL_OR, is_largest, g.binary(ops.NOT_EQUAL, x, x))
    places = g.reshape(g.iota(size), (size, *[1] * (x.rank - axis - 1)))
    return g.reduce(ops.REDUCE_MIN, g.select(is_largest, places, size - 1), [axis])


@composes(ops.ARG_MIN)
def arg_min(g: Builder, x: Value, *, axis: int, dtype: DType) -> Value:
    # The lowest integer has no negative.
    flipped = g.op(ops.NEG, x) if x.dtype.is_float else g.sub(255 if x.dtype is DType.UINT8 else -1, x)
    return g.op(ops.ARG_MAX, flipped, axis=axis, dtype=dtype)


@lowers(ops.TOPK_V2, layout=TILE)
def top_k(tt: Lowerer, x: Value, *, k: int) -> list[DeviceTensor]:
    """By a stable sort, since ttnn.topk promises no order among equals."""
    rows, size, _ = around(x, x.rank - 1)
    values, places = tt.sort(tt.tiles(x, shape=(rows, size)), -1, descending=True, stable=True)
    results = [values, tt.tiles(places, dtype=INT32)]
    return results if k == size else [tt.slice(result, [0, 0], [rows, k]) for result in results]


@composes(ops.TOPK_V2)
def top_k_by_counting(g: Builder, x: Value, *, k: int) -> list[Value]:
    """An element's place in the order is the number of those that come before it."""
    rows, size, _ = around(x, x.rank - 1)
    refuse_unless(rows * size * size <= _MOST_PAIRS, "the pairs would take too much memory")
    x, places = g.reshape(x, (rows, size)), g.iota(size)
    each, other = g.unsqueeze(x, 1), g.unsqueeze(x, 2)
    is_earlier = g.less(g.unsqueeze(places, 1), places)
    wins_a_tie = g.binary(ops.LOGICAL_AND, g.equal(other, each), is_earlier)
    comes_before = g.binary(ops.LOGICAL_OR, g.greater(other, each), wins_a_tie)
    order = g.reduce(ops.SUM, g.cast(comes_before, DType.INT32), [1], keep_dims=True)
    chosen = g.reduce(ops.SUM, g.select(g.equal(order, g.unsqueeze(g.iota(k), 1)), places, 0), [2])
    return [g.op(ops.GATHER_ELEMENTS, x, chosen, axis=1), chosen]
