"""Writing at places that a tensor names. Circle has only SCATTER_ND, which sums into zeros.

To replace or to reduce, the places are sorted, so that equal ones lie together in their own order. SCATTER_ND then
only tells each place which update is its last, and a gather fetches that. So any dtype, inf and NaN come through.
"""

from tico.export.converters.promotion import as_numbers, combine
from tico.export.converters.reduction.scans import scan
from tico.ir import Builder, Dim, DType, Op, Value, ops
from tico.ir.ops.declare import with_dim


def checked(g: Builder, index: Value, size: Dim) -> Value:
    """The index as int32, with a range check at run time. Arithmetic on it could otherwise hide a bad index."""
    for reader in index.uses:  # every layer of a model writes its cache at the same places
        count = reader.inputs[0].made_by(ops.RANGE)
        is_iota = count is not None and count.attrs == {"start": 0, "limit": size, "delta": 1}
        if reader.op is ops.GATHER and is_iota and reader.output.type == (index.shape, DType.INT32):
            return reader.output
    return g.gather(g.iota(size), index, 0)


def along(g: Builder, vector: Value, x: Value, axis: int) -> Value:
    """A vector, shaped to broadcast along one axis of `x`."""
    return g.reshape(vector, (vector.numel, *[1] * (x.rank - 1 - axis)))


def _summed(g: Builder, places: Value, updates: Value, size: Dim) -> Value:
    return g.op(ops.SCATTER_ND, g.unsqueeze(places, 1), updates, shape=(size, *updates.shape[1:]))


def hits(g: Builder, places: Value, size: Dim) -> Value:
    """How often each place is named."""
    return _summed(g, places, g.full(places.shape, 1, DType.INT32), size)


def _in_order(g: Builder, places: Value) -> tuple[Value, ...]:
    return g.node(ops.TOPK_V2, places, k=places.numel).outputs


def _last_updates(g: Builder, ordered: Value, numbers: Value, size: Dim) -> Value:
    """For each place, 1 + the number of its last update, or 0 where there is none."""
    following = g.narrow(g.pad(ordered, [(0, 1)], -1), 0, 1, ordered.numel)
    return _summed(g, ordered, g.select(g.equal(ordered, following), 0, g.add(numbers, 1)), size)


def _fetched(g: Builder, updates: Value, last: Value, axis: int) -> Value:
    return g.gather(updates, g.clamp(g.sub(last, 1), 0, None), axis)


def replaced(g: Builder, x: Value, axis: int, places: Value, updates: Value) -> Value:
    """`x.index_copy(axis, places, updates)`, with int32 places. Of duplicates the last wins, as on PyTorch's CPU.

    `updates` broadcasts.
    """
    if 0 in places.shape:
        return x
    size, updates = x.shape[axis], g.at_rank(updates, x.rank)
    if updates.shape[axis] == 1:
        written = hits(g, places, size)
    else:
        ordered, numbers = _in_order(g, places)
        written = _last_updates(g, ordered, numbers, size)
        updates = _fetched(g, updates, written, axis)
    return g.select(along(g, g.greater(written, 0), x, axis), updates, x)


def is_run(index: Value) -> bool:
    """Whether `index` is one place, or a place plus `arange(n)`, as a key-value cache is written."""
    total = index.made_by(ops.ADD)
    if total is None or index.numel == 1:
        return index.numel == 1
    for first, steps in (total.inputs, total.inputs[::-1]):
        widened = steps.made_by(ops.CAST)
        count = (widened.inputs[0] if widened and steps.dtype is DType.INT64 else steps).made_by(ops.RANGE)
        if first.numel == 1 and count and count.attrs["delta"] == 1:
            return isinstance(index.numel, int) and index.numel > 0
    return False


def replaced_run(g: Builder, x: Value, axis: int, index: Value, updates: Value) -> Value:
    """`x.index_copy(axis, index, updates)`, where `is_run(index)`."""
    first = g.narrow(checked(g, g.reshape(index, (index.numel,)), x.shape[axis]), 0, 0, 1)
    start = g.concat([first if other == axis else g.full((1,), 0, DType.INT32) for other in range(x.rank)], 0)
    return g.op(ops.DYNAMIC_UPDATE_SLICE, x, g.at_rank(updates, x.rank), start)


def _sums(g: Builder, x: Value, axis: int, places: Value, updates: Value) -> Value:
    rows = g.move_axis(g.widen(as_numbers(g, updates)), axis, 0)
    return g.cast(g.move_axis(_summed(g, places, rows, x.shape[axis]), 0, axis), x.dtype)


def _reductions(g: Builder, op: Op, x: Value, axis: int, places: Value, updates: Value) -> Value:
    ordered, numbers = _in_order(g, places)

    def merge(earlier: list[Value], later: list[Value]) -> list[Value]:
        return [later[0], g.select(g.equal(earlier[0], later[0]), combine(g, op, earlier[1], later[1]), later[1])]

    keys = g.at_rank(along(g, ordered, x, axis), x.rank)
    _, running = scan(g, [keys, g.gather(updates, numbers, axis)], axis, merge)
    return _fetched(g, running, _last_updates(g, ordered, g.iota(places.numel), x.shape[axis]), axis)


_REDUCTIONS = {"prod": ops.MUL, "amax": ops.MAXIMUM, "amin": ops.MINIMUM, "sum": ops.ADD, "mean": ops.ADD}


def reduced(
    g: Builder, x: Value, axis: int, places: Value, updates: Value, how: str, include_self: bool = True
) -> Value:
    """`x.index_reduce(axis, places, updates, how)`, with int32 places. `how` may also be "sum"."""
    if 0 in places.shape:
        return x
    op, updates = _REDUCTIONS[how], g.broadcast_to(updates, with_dim(x.shape, axis, places.numel))
    new = _sums(g, x, axis, places, updates) if op is ops.ADD else _reductions(g, op, x, axis, places, updates)
    new = combine(g, op, x, new) if include_self else new
    if how == "sum" and include_self:
        return new
    counts = along(g, hits(g, places, x.shape[axis]), x, axis)
    if how == "mean":
        wide = g.widen(new) if x.dtype.is_float else g.cast(new, DType.INT64)
        divisor = g.cast(g.clamp(g.add(counts, int(include_self)), 1, None), wide.dtype)
        new = g.cast(g.op(ops.DIV if x.dtype.is_float else ops.FLOOR_DIV, wide, divisor), x.dtype)
    return g.select(g.greater(counts, 0), new, x)
