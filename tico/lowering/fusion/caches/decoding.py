"""One step of decoding: a token's keys and values go into a cache, and its queries attend to that."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from tico.ir import Builder, Graph, Node, Type, Value, ops
from tico.ir.ops.declare import fused
from tico.ir.rewrite import Rewrite, replace
from tico.lowering.fusion.attention.qkv import SPLIT_HEADS
from tico.lowering.fusion.attention.rotary import ROTARY
from tico.program.specs import TILE_SIZE
from tico.rewrites.match import before_reshapes

_LARGEST_HEAD = 256


@fused(indices=lambda node: (node.inputs[3], node.inputs[1].static_shape[2:3]))
def CACHED_ATTENTION(
    x: Value, keys: Value, values: Value, position: Value, *tables: Value, heads: int, scale: float
) -> list[Type]:
    """For one token's Q, K and V side by side: its attention [1, 1, H, D], and the two states with K and V written in.

    `tables` are ROTARY's, for Q and K. Nothing else reads the states' old values.
    """
    return [Type((1, 1, heads, keys.shape[3]), x.dtype), keys.type, values.type]


def fuse_decoding(graph: Graph) -> Rewrite:
    """Update the caches of `graph` in place, where nothing else reads them.

    Before: q, k, v = split_heads(x)
            keys, values = update(keys, rotary(k), position), update(values, v, position)
            y = attention(rotary(q), keys, values, mask=arange(S) <= position)
    After:  y, keys, values = cached_attention(x, keys, values, position, cos, sin)
    """
    return Rewrite("fuse_decoding", frozenset({ops.ATTENTION}), partial(_fuse, graph))


def _fuse(graph: Graph, g: Builder, node: Node) -> Value | None:
    if len(node.inputs) != 4 or node.attrs["causal"]:
        return None
    q, keys, values, mask = node.inputs
    (batch, heads, length, size), (_, key_heads, room, _) = q.static_shape, keys.static_shape
    fits = (batch, length) == (1, 1) and key_heads <= TILE_SIZE and size <= _LARGEST_HEAD
    if not fits or size % TILE_SIZE or room % TILE_SIZE or keys.shape != values.shape or keys is values:
        return None
    position = _last_visible(mask, room)
    if position is None or position not in graph.inputs:
        return None
    updates = [update for cache in (keys, values) if (update := _update_of(graph, cache, node, position))]
    if len(updates) != 2:
        return None
    (old_keys, k, _), (old_values, v, _) = (update.inputs for update in updates)
    q, k, tables = _before_rotary(q, k)
    split = q.made_by(SPLIT_HEADS)
    if split is not None and list(split.outputs) == [q, k, v]:
        packed = split.inputs[0]
    else:
        packed = g.concat([g.reshape(x, (1, 1, -1)) for x in (q, k, v)], 2)
    operands = packed, old_keys, old_values, position, *tables
    mixed, *caches = g.node(CACHED_ATTENTION, *operands, heads=heads, scale=node.attrs["scale"]).outputs
    for update, cache in zip(updates, caches):
        replace(update, [cache])
    return g.reshape(mixed, node.output.shape)


def _counts_to(x: Value, count: int) -> bool:
    return x.data is not None and x.numel == count and np.array_equal(x.data.array().ravel(), np.arange(count))


def _last_visible(mask: Value, room: int) -> Value | None:
    """The position, if the mask is `arange(room) <= position`."""
    choice = before_reshapes(mask).made_by(ops.SELECT_V2)
    if choice is None or mask.shape != (1, 1, 1, room) or [x.scalar for x in choice.inputs[1:]] != [0, -math.inf]:
        return None
    visible = before_reshapes(choice.inputs[0]).made_by(ops.LESS_EQUAL)
    if visible is None or not _counts_to(visible.inputs[0], room) or visible.inputs[1].numel != 1:
        return None
    return before_reshapes(visible.inputs[1])


def _update_of(graph: Graph, cache: Value, attention: Node, position: Value) -> Node | None:
    """The node that makes `cache`, if it writes one row of a state at `position` and may do so in place."""
    update = cache.made_by(ops.DYNAMIC_UPDATE_SLICE)
    if update is None or cache.uses != {attention: 1, graph.end: 1}:
        return None
    old, row, start = update.inputs
    is_state = (old, cache) in zip(graph.state_before.values(), graph.state_after.values())
    places = start.made_by(ops.CONCATENATION)
    if not is_state or old.uses != {update: 1} or row.shape != (*old.shape[:2], 1, old.shape[3]) or places is None:
        return None
    # Export gathers the position from arange, so that one out of range is an error. The other starts are clamped to 0.
    check = before_reshapes(places.inputs[2]).made_by(ops.GATHER) if len(places.inputs) == 4 else None
    if check is None or not _counts_to(check.inputs[0], old.static_shape[2]):
        return None
    return update if before_reshapes(check.inputs[1]) is position else None


def _before_rotary(q: Value, k: Value) -> tuple[Value, Value, list[Value]]:
    """The queries and keys before a rotation that they share, and its tables."""
    first, second, size = q.made_by(ROTARY), k.made_by(ROTARY), q.static_shape[3]
    if first is None or second is None or (size != TILE_SIZE and size % (2 * TILE_SIZE)):
        return q, k, []
    tables, others = ([before_reshapes(table) for table in rotary.inputs[1:]] for rotary in (first, second))
    if tables != others or any(table.shape != (1, 1, 1, size) for table in (*first.inputs[1:], *second.inputs[1:])):
        return q, k, []
    return first.inputs[0], second.inputs[0], tables
