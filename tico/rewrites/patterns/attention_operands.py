"""Work before attention that the operator can do itself."""

from __future__ import annotations

import numpy as np

from tico.ir import Builder, Node, Rewriter, Value, ops, rewrites
from tico.rewrites.match import before_reshapes, scaled


@rewrites(ops.ATTENTION)
def absorb_scale(g: Builder, node: Node) -> Value | None:
    """Move a factor on the queries or the keys into attention's scale.

    Before: y = attention(q * 0.5, k, v, scale=1)
    After:  y = attention(q, k, v, scale=0.5)
    """
    for place in (0, 1):
        x = node.inputs[place]
        if (pair := scaled(before_reshapes(x, alone=True), alone=True)) and pair[1] > 0:
            operands = [*node.inputs[:place], g.reshape(pair[0], x.shape), *node.inputs[place + 1 :]]
            return g.clone_with(node, *operands, scale=node.attrs["scale"] * pair[1])
    return None


@rewrites(ops.ATTENTION)
def group_queries(g: Builder, node: Node) -> Value | None:
    """Let query heads share a key head, instead of copying it for each.

    Before: y = attention(q, repeat_kv(k, 3), repeat_kv(v, 3))
    After:  y = attention(q, k, v)
    """
    q, k, v, *mask = node.inputs
    keys, values = _before_repeat(g, k), _before_repeat(g, v)
    return g.clone_with(node, q, keys, values, *mask) if keys and values and keys.shape[1] == values.shape[1] else None


def _before_repeat(g: Builder, x: Value) -> Value | None:
    copies = before_reshapes(x).made_by(ops.BROADCAST_TO)
    if copies is None or copies.output.rank not in (4, 5):
        return None
    batch, *groups, _, length, size = copies.output.shape
    original = g.at_rank(copies.inputs[0], copies.output.rank)
    if original.shape != (batch, *groups, 1, length, size) or (batch, length, size) != (x.shape[0], *x.shape[2:]):
        return None
    return g.reshape(before_reshapes(original), (batch, *(groups or [1]), length, size))


@rewrites(ops.ATTENTION)
def drop_known_mask(g: Rewriter, node: Node) -> Value | None:
    """Drop a constant mask that hides nothing, or just the future.

    Before: y = attention(q, k, v, [[0, -inf], [0, 0]])
    After:  y = attention(q, k, v, causal=True)
    """
    q, k, v, *masks = node.inputs
    if not masks or masks[0].data is None:
        return None
    key = ("is causal", masks[0], q.shape[2], k.shape[2])
    if key not in g.memo:
        g.memo[key] = _is_causal(masks[0].data.array(), (q.shape[2], k.shape[2]))
    return None if g.memo[key] is None else g.clone_with(node, q, k, v, causal=g.memo[key])


def _is_causal(mask: np.ndarray, shape: tuple[object, object]) -> bool | None:
    """False for a mask that hides nothing, and None for one that must stay."""
    if not mask.any():
        return False
    if mask.shape[2:] != shape or shape[0] != shape[1]:
        return None
    is_past = np.tri(mask.shape[2], dtype=bool)
    return True if np.where(is_past, mask == 0, mask <= -1e9).all() else None
