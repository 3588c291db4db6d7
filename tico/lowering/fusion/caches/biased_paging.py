"""A step of decoding whose attention has a position bias, as T5's has."""

from __future__ import annotations

from tico.ir import Builder, Node, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.program.specs import TILE_SIZE

PAGES_WITHIN_HEADS = (0, 2, 1, 3, 4)
_LARGEST_HEAD, _MOST_HEADS = 256, 64


@fused()
def ATTEND_WITH_BIAS(q: Value, keys: Value, values: Value, pages: Value, bias: Value) -> Type:
    """Unscaled attention of q [1, N, H, D] over all the pages in each row of the table, with a bias [N, H, 1, keys]."""
    return q.type


def _gathered(x: Value) -> tuple[Value, Value] | None:
    """The cache and the table, if `x` is each sequence's pages in their order."""
    nodes: list[Node] = []
    for op in (ops.RESHAPE, ops.TRANSPOSE, ops.RESHAPE, ops.GATHER):
        if (node := (nodes[-1].inputs[0] if nodes else x).made_by(op)) is None:
            return None
        nodes.append(node)
    _, swap, split, gather = nodes
    cache, flat = gather.inputs[0], gather.inputs[1].made_by(ops.RESHAPE)
    if not cache.made_by(ops.PAGED_WRITE) or flat is None or gather.attrs["axis"] or flat.inputs[0].rank != 2:
        return None
    pages, (_, heads, length, size) = flat.inputs[0], cache.shape
    in_order = split.output.shape == (*pages.shape, heads, length, size) and swap.attrs["perm"] == PAGES_WITHIN_HEADS
    return (cache, pages) if in_order and x.shape == (pages.shape[0], heads, pages.shape[1] * length, size) else None


@rewrites(ops.ATTENTION)
def attend_with_bias(g: Builder, node: Node) -> Value | None:
    """Read the pages where they lie. Gathering them takes as long as copying the whole cache.

    Before: y = attention(q, in_order(keys[pages]), in_order(values[pages]), bias)
    After:  y = attend_with_bias(q, keys, values, pages, bias)
    """
    q, k, v, *bias = node.inputs
    rows, heads, tokens, size = q.static_shape
    fits = tokens == 1 and rows <= TILE_SIZE and heads <= _MOST_HEADS and size <= _LARGEST_HEAD and not size % TILE_SIZE
    is_plain = node.attrs["scale"] == 1 and not node.attrs["causal"] and k.shape == v.shape
    if not fits or not is_plain or [x.shape for x in bias] != [(rows, heads, 1, k.shape[2])]:
        return None
    keys, values = _gathered(k), _gathered(v)
    if keys is None or values is None or keys[1] is not values[1]:
        return None
    swap = q.made_by(ops.TRANSPOSE)
    q = swap.inputs[0] if swap and swap.attrs["perm"] == (1, 2, 0, 3) else g.reshape(q, (1, rows, heads, size))
    mixed = g.op(ATTEND_WITH_BIAS, q, keys[0], *values, *bias)
    return g.reshape(mixed, node.output.shape)
