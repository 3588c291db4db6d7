"""Each Graph operator on padded tensors. A result may have any amount of padding."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from tico.export.registry import Function, require
from tico.export.sizes.counts import Counting, counts_in, is_counted
from tico.export.sizes.padder import RULES, UNEQUAL, Padder
from tico.ir import Dim, DType, Node, Op, Shape, Value, ops
from tico.ir.dims import maximum, minimum, product
from tico.ir.ops.declare import with_dim

_OUTSIDE = "an index or a range lies outside its tensor"
_READING = ("aten.index.", "aten.index_select", "aten.gather", "aten.embedding", "aten.take")
"""The converters that write also gather, but from no place that the user named."""


def without_counts(g: Counting, results: Sequence[Value]) -> tuple[list[Node], list[Value]]:
    """The nodes of `g` and what stands for `results`, with every tensor padded. Raises NotPaddable."""
    if not g.counts and not g.checks:
        return g.nodes, list(results)
    padded = (padder := Padder(g)).run(results)
    return padder.nodes, padded


def _pads(*operators: Op) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


# Operators that never mix an element with those after it along the counted axes


@_pads(ops.TRANSPOSE, ops.CUMSUM, ops.CHECK)
def _as_it_is(p: Padder, *operands: Value, **attrs: Any) -> Value:
    return p.clone_with(p.current, *map(p.of, operands))


@_pads(ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.CONV_3D, ops.TRANSPOSE_CONV, ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D)
@_pads(ops.RESIZE_BILINEAR, ops.RESIZE_NEAREST_NEIGHBOR, ops.LAYER_NORM, ops.RMS_NORM, ops.MIRROR_PAD)
def _by_rows(p: Padder, x: Value, *others: Value, **attrs: Any) -> Value:
    mixed = x.shape[-1:] if p.current.op in (ops.LAYER_NORM, ops.RMS_NORM) else x.shape[1:]
    if p.current.op is ops.MIRROR_PAD:
        mixed = tuple(dim for dim, pair in zip(x.shape, attrs["padding"]) if pair != (0, 0))
    is_apart = not is_counted((mixed, *(other.shape for other in others), *attrs.values()))
    require(is_apart, "it works along a size that depends on the values in a tensor; select after it, not before")
    return _as_it_is(p, x, *others)


@_pads(*ops.ELEMENTWISE)
def _elementwise(p: Padder, *operands: Value, **attrs: Any) -> Value:
    node = p.current
    may_fail = node.op in (ops.DIV, ops.FLOOR_DIV, ops.FLOOR_MOD, ops.POW) and node.output.dtype.is_integer
    fills = [None, 1] if may_fail else [None] * len(operands)
    return p.clone_with(node, *(p.aligned(x, node.output.shape, fill) for x, fill in zip(operands, fills)))


@_pads(ops.BROADCAST_TO)
def _broadcast(p: Padder, x: Value, *, shape: Shape) -> Value:
    return p.broadcast_to(p.aligned(x, shape), p.uppers(shape))


@_pads(ops.RANGE)
def _range(p: Padder, *, start: Dim, limit: Dim, delta: int) -> Value:
    return p.add(p.mul(p.iota(p.upper(p.current.output.numel)), delta), p.size(start))


@_pads(ops.DIMS)
def _dims(p: Padder, *, values: Shape) -> Value:
    return p.concat([p.reshape(p.size(dim), (1,)) for dim in values], 0)


# Operators that combine elements, for which the padding gets a neutral value

_NEUTRAL: dict[Op, Callable[[DType], Any]] = {
    **dict.fromkeys((ops.SUM, ops.MEAN, ops.REDUCE_ANY), lambda dtype: 0),
    **dict.fromkeys((ops.REDUCE_PROD, ops.REDUCE_ALL), lambda dtype: 1),
}
_PICKS_LARGEST = (ops.REDUCE_MAX, ops.ARG_MAX, ops.TOPK_V2)


def _losing(p: Padder, x: Value, axes: Sequence[int]) -> Value:
    """`x` with padding that no maximum or minimum picks. In a tie the true elements win, since they come first."""
    padded, is_max = p.of(x), p.current.op in _PICKS_LARGEST
    if x.dtype.is_float:
        return p.filled(padded, x.shape, -math.inf if is_max else math.inf, axes)
    # The lowest int64 would not fit a chip's int32.
    return p.filled(padded, x.shape, p.reduce(ops.REDUCE_MIN if is_max else ops.REDUCE_MAX, padded, axes, True), axes)


@_pads(ops.REDUCE_MAX, ops.REDUCE_MIN, ops.ARG_MAX, ops.ARG_MIN)
def _extreme_of(p: Padder, x: Value, **attrs: Any) -> Value:
    axes = [axis for axis in attrs.get("axes") or [attrs["axis"]] if is_counted(x.shape[axis])]
    for axis in axes:
        p.check_at_most(1, x.shape[axis], "nothing is selected, so there is no largest or smallest element")
    return p.clone_with(p.current, _losing(p, x, axes))


@_pads(*_NEUTRAL)
def _reduction(p: Padder, x: Value, *, axes: tuple[int, ...], keep_dims: bool) -> Value:
    filled = p.filled(p.of(x), x.shape, _NEUTRAL[p.current.op](x.dtype), axes)
    count = product(x.shape[axis] for axis in axes)
    if p.current.op is not ops.MEAN or not is_counted(count):
        return p.clone_with(p.current, filled)
    return p.cast(p.div(p.reduce(ops.SUM, p.widen(filled), axes, keep_dims), count), x.dtype)


@_pads(ops.SOFTMAX, ops.LOG_SOFTMAX)
def _softmax(p: Padder, x: Value, **attrs: Any) -> Value:
    never_empty = (*x.shape[:-1], maximum(x.shape[-1], 1))  # a row of nothing but -inf would give NaN
    return p.filled(p.clone_with(p.current, p.filled(p.of(x), never_empty, -math.inf, [-1])), x.shape, 0, [-1])


@_pads(ops.TOPK_V2)
def _top_k(p: Padder, x: Value, *, k: Dim) -> list[Value]:
    if not is_counted(k) or any(p.count_of(each).is_read for each in counts_in(k)):
        p.check_at_most(k, x.shape[-1], "fewer elements are selected than topk asks for")
    filled = _losing(p, x, [x.rank - 1] * is_counted(x.shape[-1]))
    values, places = p.node(ops.TOPK_V2, filled, k=minimum(p.upper(k), filled.shape[-1])).outputs
    shape = p.current.output.shape
    return [p.filled(p.fit(values, p.uppers(shape)), shape, 0, [-1]), places]


@_pads(ops.BATCH_MATMUL)
def _matmul(p: Padder, a: Value, b: Value, *, adjoint_lhs: bool, adjoint_rhs: bool) -> Value:
    batch, inner = p.current.output.shape[:-2], a.shape[-1 - adjoint_lhs]
    sides = ((a, a.rank - 1 - adjoint_lhs), (b, b.rank - 2 + adjoint_rhs))
    operands = [p.aligned(x, batch + with_dim(x.shape, axis, inner)[-2:], 0, [axis]) for x, axis in sides]
    return p.clone_with(p.current, *operands)


@_pads(ops.FULLY_CONNECTED)
def _linear(p: Padder, x: Value, weight: Value, *bias: Value, activation: str) -> Value:
    rows = p.aligned(x, (*x.shape[:-1], weight.shape[1]), 0, [-1])
    vectors = (p.aligned(vector, weight.shape[:1]) for vector in bias)
    return p.clone_with(p.current, rows, p.aligned(weight, weight.shape, 0, [-1]), *vectors)


@_pads(ops.ATTENTION)
def _attention(p: Padder, q: Value, k: Value, v: Value, *mask: Value, scale: float, causal: bool) -> Value:
    require(not is_counted((q.shape[1], q.shape[3], k.shape[1])), "its heads depend on the values in a tensor")
    keys, values = (p.aligned(x, (q.shape[0], *k.shape[1:3], x.shape[3]), 0, [2]) for x in (k, v))
    scores = (*q.shape[:3], k.shape[2])
    added = [p.aligned(x, scores) for x in mask]
    if is_counted(k.shape[2]):
        sees = p.is_true(scores, 3)
        if causal:
            is_past = p.op(ops.GREATER_EQUAL, p.unsqueeze(p.iota(p.upper(q.shape[2])), 1), p.iota(keys.shape[2]))
            sees, causal = p.op(ops.LOGICAL_AND, sees, is_past), False
        added = [p.at_rank(p.select(sees, added[0] if added else p.constant(0, q.dtype), -math.inf), 4)]
    return p.op(ops.ATTENTION, p.of(q), keys, values, *added, scale=scale, causal=causal)


# Operators that move elements, which becomes a gather where the counts say whereto


def _strides(shape: Shape) -> list[Dim]:
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def _middle(old: Shape, new: Shape) -> tuple[Shape, Shape, Shape, Shape]:
    """What both shapes start with, the rest of each, and what both end with. Ones are left out."""
    a, b = (tuple(dim for dim in shape if dim != 1) for shape in (old, new))
    head = next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
    pairs = list(zip(a[head:][::-1], b[head:][::-1]))
    tail = next((at for at, (x, y) in enumerate(pairs) if x != y), len(pairs))
    return a[:head], a[head : len(a) - tail], b[head : len(b) - tail], a[len(a) - tail :]


@_pads(ops.RESHAPE)
def _reshape(p: Padder, x: Value, *, shape: Shape) -> Value:
    """Padding stays at the end only while a count is the outermost of the axes that are merged or split."""
    before, old, new, after = _middle(x.shape, shape)
    if is_counted((old, new)):
        p.check_equal(product(old), product(new), UNEQUAL)
    outer, inner, length = p.uppers(before), p.uppers(after), product(p.uppers(new))
    flat = p.reshape(p.of(x), (*outer, product(p.uppers(old)), *inner))
    if not is_counted((old[1:], new[1:])):
        return p.reshape(p.fit(flat, (*outer, length, *inner)), p.uppers(shape))
    places = _renumbered(p, _renumbered(p, p.iota(length), p.uppers(new), new), old, p.uppers(old))
    return p.reshape(p.take(flat, places, len(before)), p.uppers(shape))


def _renumbered(p: Padder, places: Value, old: Shape, new: Shape) -> Value:
    """From flat places in a tensor of one shape, to those of the same coordinates in a tensor of another."""
    if old[1:] == new[1:]:
        return places
    result = p.constant(0, DType.INT32)
    for stride, new_stride in zip(_strides(old), _strides(new)):
        coordinate = p.binary(ops.FLOOR_DIV, places, p.size(maximum(stride, 1)))
        places = p.sub(places, p.mul(coordinate, p.size(stride)))
        result = p.add(result, p.mul(coordinate, p.size(new_stride)))
    return result


@_pads(ops.CONCATENATION)
def _concatenation(p: Padder, *parts: Value, axis: int) -> Value:
    shape, sizes = p.current.output.shape, [x.shape[axis] for x in parts]
    joined = p.concat([p.aligned(x, with_dim(shape, axis, size)) for x, size in zip(parts, sizes)], axis)
    if not is_counted(tuple(sizes[:-1])):
        return joined
    places = steps = p.iota(p.upper(shape[axis]))
    for end, size in zip(accumulate(sizes), sizes[:-1]):
        places = p.add(places, p.select(p.less(steps, p.size(end)), 0, p.size(p.upper(size) - size)))
    return p.take(joined, places, axis)


@_pads(ops.SLICE)
def _slice(p: Padder, x: Value, *, begin: Shape, size: Shape, step: tuple[int, ...]) -> Value:
    result = p.of(x)
    for axis, (dim, first, count, stride) in enumerate(zip(x.shape, begin, size, step)):
        if (first, count) == (0, dim):
            continue
        # A selection's own count fits by the way in which it was made.
        if is_counted((dim, first, count)) and all(p.count_of(each).is_read for each in counts_in(count)):
            p.check_at_most(0, minimum(first, count), _OUTSIDE)
            p.check_at_most(first + (count - 1) * stride + 1, dim, _OUTSIDE)
        most = p.upper(count)
        if is_counted(first):
            result = p.take(result, p.add(p.mul(p.iota(most), stride), p.size(first)), axis)
        else:
            reach = maximum(result.shape[axis], first + (most - 1) * stride + 1)
            result = p.narrow(p.fit(result, with_dim(result.shape, axis, reach)), axis, first, most, stride)
    return result


@_pads(ops.PAD)
def _pad(p: Padder, x: Value, *, padding: ops.Padding, value: Any) -> Value:
    shape = p.current.output.shape
    result = p.filled(p.of(x), x.shape, value, [axis for axis, (_, after) in enumerate(padding) if after != 0])
    result = p.pad(result, [(p.upper(before), 0) for before, _ in padding], value)
    for axis, (before, _) in enumerate(padding):
        if is_counted(before):
            result = p.pad(result, [(0, int(other == axis)) for other in range(x.rank)], value)
            result = p.take(result, p.add(p.iota(p.upper(shape[axis])), p.size(p.upper(before) - before)), axis)
    return p.fit(result, p.uppers(shape), value)


@_pads(ops.REVERSE_V2)
def _reverse(p: Padder, x: Value, *, axis: int) -> Value:
    if not is_counted(size := x.shape[axis]):
        return _as_it_is(p, x)
    return p.take(p.of(x), p.sub(p.size(size - 1), p.iota(p.upper(size))), axis)


@_pads(ops.TILE)
def _tile(p: Padder, x: Value, *, multiples: Shape) -> Value:
    result, plain = p.of(x), list(multiples)
    for axis, (size, times) in enumerate(zip(x.shape, multiples)):
        if times != 1 and is_counted((size, times)):
            places = p.binary(ops.FLOOR_MOD, p.iota(p.upper(size * times)), p.size(maximum(size, 1)))
            result, plain[axis] = p.take(result, places, axis), 1
    return p.op(ops.TILE, result, multiples=tuple(plain))


# Operators that index, for which the padding names place 0


def _indices(p: Padder, indices: Value, sizes: Shape) -> Value:
    """`sizes` are those of the indexed axes. The last axis of `indices` runs through them, if there are several."""
    padded = p.aligned(indices, indices.shape, 0)
    if is_counted(sizes) and (p.current.op is ops.SCATTER_ND or p.source.op.startswith(_READING)):
        limits = p.reshape(_dims(p, values=sizes), (len(sizes),) * (len(sizes) > 1))
        inside = p.filled(p.less(padded, p.cast(limits, padded.dtype)), indices.shape, True)
        p.check(p.reduce(ops.REDUCE_ALL, inside, range(inside.rank)), _OUTSIDE)
    return padded


@_pads(ops.GATHER)
def _gather(p: Padder, x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    table = p.aligned(x, indices.shape[:batch_dims] + x.shape[batch_dims:])
    return p.clone_with(p.current, table, _indices(p, indices, (x.shape[axis],)))


@_pads(ops.GATHER_ELEMENTS)
def _gather_elements(p: Padder, x: Value, indices: Value, *, axis: int) -> Value:
    table = p.aligned(x, with_dim(indices.shape, axis, x.shape[axis]))
    return p.clone_with(p.current, table, _indices(p, indices, (x.shape[axis],)))


@_pads(ops.GATHER_ND)
def _gather_nd(p: Padder, x: Value, indices: Value) -> Value:
    return p.clone_with(p.current, p.of(x), _indices(p, indices, x.shape[: int(indices.shape[-1])]))


@_pads(ops.SCATTER_ND)
def _scatter_nd(p: Padder, indices: Value, updates: Value, *, shape: Shape) -> Value:
    depth = int(indices.shape[-1])
    added = p.aligned(updates, indices.shape[:-1] + shape[depth:], 0, range(indices.rank - 1))
    return p.op(ops.SCATTER_ND, _indices(p, indices, shape[:depth]), added, shape=p.uppers(shape))
