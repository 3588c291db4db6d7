"""A paged cache in builtins. A write makes the whole cache anew, and attention reads all the pages in its table."""

import math

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.decompositions.registry import decomposition_of
from tico.ir.dims import Dim
from tico.ir.dtypes import DType
from tico.ir.graph import Value


def _positions(g: Builder, start: Value, count: Dim) -> Value:
    """[N, S]"""
    return g.add(g.unsqueeze(g.cast(start, DType.INT32), 1), g.iota(count))


@decomposition_of(ops.PAGED_WRITE)
def paged_write(g: Builder, cache: Value, rows: Value, start: Value, pages: Value) -> Value:
    (count, heads, length, size), tokens = cache.shape, rows.shape[2]
    table = g.reshape(g.add(g.unsqueeze(g.mul(g.cast(pages, DType.INT32), length), 2), g.iota(length)), (-1,))
    reach = pages.shape[1] * length
    positions = g.gather(g.iota(reach), _positions(g, start, ops.tokens_each(rows, start)), 0)  # checks their range
    firsts = g.unsqueeze(g.mul(g.iota(start.shape[0]), reach), 1)
    slots = g.gather(table, g.reshape(g.add(firsts, positions), (tokens, 1)), 0)
    # For each row of the cache, the token that goes there, counted from 1.
    writers = g.op(ops.SCATTER_ND, slots, g.add(g.iota(tokens), 1), shape=(count * length,))
    by_token = g.reshape(g.transpose(rows, (0, 2, 1, 3)), (tokens, heads * size))
    spread = g.gather(by_token, g.clamp(g.sub(writers, 1), 0, tokens - 1), 0)
    spread = g.transpose(g.reshape(spread, (count, length, heads, size)), (0, 2, 1, 3))
    return g.select(g.greater(g.reshape(writers, (count, 1, length, 1)), 0), spread, cache)


def _in_order(g: Builder, cache: Value, pages: Value) -> Value:
    """Each sequence's pages, as [N, G, M * B, D]."""
    (count, heads, length, size), (sequences, width) = cache.shape, pages.shape
    parts = g.add(g.unsqueeze(g.mul(g.cast(pages, DType.INT32), heads), 1), g.unsqueeze(g.iota(heads), 1))
    picked = g.gather(g.reshape(cache, (count * heads, length * size)), g.reshape(parts, (-1,)), 0)
    return g.reshape(picked, (sequences, heads, width * length, size))


def _mask(g: Builder, positions: Value, keys: Dim, window: int, chunk: int, dtype: DType) -> Value:
    """[N, 1, S, keys]"""
    own, others = g.reshape(positions, (positions.shape[0], 1, positions.shape[1], 1)), g.iota(keys)
    hidden = g.less(own, others)
    firsts = [g.sub(own, window - 1)] if window else []
    firsts += [g.sub(own, g.binary(ops.FLOOR_MOD, own, chunk))] if chunk else []
    for first in firsts:
        hidden = g.binary(ops.LOGICAL_OR, hidden, g.less(others, first))
    return g.select(hidden, g.constant(-math.inf, dtype), 0)


@decomposition_of(ops.PAGED_ATTENTION)
def paged_attention(
    g: Builder,
    q: Value,
    keys: Value,
    values: Value,
    start: Value,
    pages: Value,
    *sinks: Value,
    scale: float,
    window: int,
    chunk: int,
    cap: float,
) -> Value:
    (_, heads, tokens, size), sequences, count = q.shape, start.shape[0], ops.tokens_each(q, start)
    k, v = (g.widen(_in_order(g, cache, pages)) for cache in (keys, values))
    _, groups, reach, _ = k.shape
    grouped = (sequences, groups, heads // groups * count)
    rows = g.transpose(g.reshape(g.widen(q), (heads, sequences, count, size)), (1, 0, 2, 3))
    scores = g.mul(g.matmul(g.reshape(rows, (*grouped, size)), k, adjoint_rhs=True), scale / (cap or 1))
    if cap:
        scores = g.mul(g.op(ops.TANH, scores), cap)
    scores = g.reshape(scores, (sequences, heads, count, reach))
    scores = g.add(scores, _mask(g, _positions(g, start, count), reach, window, chunk, scores.dtype))
    if sinks:
        sink = g.broadcast_to(g.reshape(g.widen(sinks[0]), (heads, 1, 1)), (sequences, heads, count, 1))
        scores = g.concat([scores, sink], 3)
    weights = g.reshape(g.narrow(g.op(ops.SOFTMAX, scores), 3, 0, reach), (*grouped, reach))
    mixed = g.reshape(g.matmul(weights, v), (sequences, heads, count, v.shape[3]))
    return g.cast(g.reshape(g.transpose(mixed, (1, 0, 2, 3)), (1, heads, tokens, v.shape[3])), q.dtype)
