"""A key-value cache in pages.

A cache is [P, G, B, D]: P pages of B tokens, for G heads. A step has N sequences of S tokens each, which lie one after
the other along one axis of T = N * S. Sequence n has its first token at the position `start[n]`, and position p lies in
row p % B of the page `pages[n, p // B]`.
"""

from tico.ir.dims import Dim, may_equal
from tico.ir.dtypes import DType, Type
from tico.ir.graph import Node, Value
from tico.ir.ops.declare import common_dtype, declared, expect, same_shape


def tokens_each(x: Value, start: Value) -> Dim:
    """S, for x [1, heads, T, size]."""
    return x.shape[2] // start.shape[0]


def _expect_step(x: Value, cache: Value, start: Value, pages: Value) -> None:
    expect(x.rank == cache.rank == 4 and x.shape[0] == 1 and x.dtype.is_float, "it takes floats of rank 4")
    expect(start.rank == 1 and pages.rank == 2 and may_equal(start.shape[0], pages.shape[0]), "the page table misfits")
    expect(start.dtype is pages.dtype and start.dtype in (DType.INT32, DType.INT64), "indices are int32 or int64")
    expect(0 not in (*x.shape, *cache.shape, *pages.shape, *start.shape), "it takes no empty tensor")
    expect(may_equal(x.shape[2] % start.shape[0], 0), "the sequences differ in length")
    expect(may_equal(x.shape[3], cache.shape[3]), "the head sizes differ")


def _starts(x: Value, cache: Value, start: Value, pages: Value) -> tuple[Value, tuple[int, ...]]:
    return start, (pages.static_shape[1] * cache.static_shape[2] - int(tokens_each(x, start)) + 1,)


def _starts_of_write(node: Node) -> tuple[Value, tuple[int, ...]]:
    cache, rows, start, pages = node.inputs
    return _starts(rows, cache, start, pages)


@declared(composite=True, indices=_starts_of_write)
def PAGED_WRITE(cache: Value, rows: Value, start: Value, pages: Value) -> Type:
    """The cache with `rows` [1, G, T, D] at their positions. Where several meet, that row gets any of the T."""
    _expect_step(rows, cache, start, pages)
    expect(may_equal(rows.shape[1], cache.shape[1]), "the heads differ")
    return Type(cache.shape, common_dtype(cache, rows))


@declared(composite=True, indices=lambda node: _starts(*node.inputs[:2], *node.inputs[3:5]))
def PAGED_ATTENTION(
    q: Value,
    keys: Value,
    values: Value,
    start: Value,
    pages: Value,
    *sinks: Value,
    scale: float,
    window: int = 0,
    chunk: int = 0,
    cap: float = 0.0,
) -> Type:
    """Causal attention of q [1, H, T, D] over the caches, whose rows have to be finite even where no query sees them.

    A query sees only the last `window` positions, or only those in its own run of `chunk`, unless these are 0. A `cap`
    turns each score s into `cap * tanh(s / cap)`. The optional `sinks` [H] are one more score, of a key with no value.
    """
    _expect_step(q, keys, start, pages)
    expect(values.rank == 4 and same_shape(keys.shape[:3], values.shape[:3]), "the two caches differ")
    expect(may_equal(q.shape[1] % keys.shape[1], 0), "the key heads do not divide the query heads")
    expect(len(sinks) <= 1 and all(x.shape == q.shape[1:2] for x in sinks), "it takes a sink for each head")
    expect(0 <= window < 2**31 and 0 <= chunk < 2**31 and cap >= 0, "a window, chunk or cap is out of range")
    return Type((*q.shape[:3], values.shape[3]), common_dtype(q, keys, values, *sinks))
