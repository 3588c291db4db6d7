"""A key-value cache in the state: writing to it in place, and attending only to the part that is in use."""

import math
from functools import partial

import torch
from torch import Tensor

from tico.devices.cpu.aliases import Aliases
from tico.devices.cpu.binding import BoundKernel, Context
from tico.devices.cpu.weights import dense_copy
from tico.devices.host import HostState
from tico.ir import Graph, Node, Op, Rewrite, Rewriter, Value, ops
from tico.kernels.indexing import block_at
from tico.kernels.network import attention

UPDATE_STATE = Op("DYNAMIC_UPDATE_SLICE", lambda x, update, start, *, name: x.type)
TRIMMED_ATTENTION = Op(
    "ATTENTION", lambda q, k, v, mask, used, *, names, **attrs: ops.ATTENTION.infer(q, k, v, **attrs)
)
USED_PART = Op("ATTENTION", lambda mask: mask.type)
"""A mask without the keys at the end that no query sees. Only TRIMMED_ATTENTION reads it, since its shape varies."""


def cache_rewrites(graph: Graph) -> list[Rewrite]:
    def update_in_place(g: Rewriter, node: Node) -> Value | None:
        name = graph.state_replaced_by(node)
        return None if name is None else g.op(UPDATE_STATE, *node.inputs, name=name)

    return [
        Rewrite("update_in_place", frozenset({ops.DYNAMIC_UPDATE_SLICE}), update_in_place),
        Rewrite("attend_to_used_part", frozenset({ops.ATTENTION}), _attend_to_used_part),
    ]


def _attend_to_used_part(g: Rewriter, node: Node) -> Value | None:
    _, keys, values, *masks = node.inputs
    updates = [update for cache in (keys, values) if (update := cache.made_by(UPDATE_STATE))]
    if len(updates) != 2 or not masks or masks[0].shape[3] != keys.shape[2] or not all(x.numel for x in node.inputs):
        return None
    if (key := (USED_PART, masks[0])) not in g.memo:
        g.memo[key] = g.op(USED_PART, masks[0])
    names = tuple(update.attrs["name"] for update in updates)
    return g.op(TRIMMED_ATTENTION, *node.inputs, g.memo[key], names=names, **node.attrs)


def _is_finite(tensor: Tensor) -> bool:
    """Whether it holds no NaN, and nothing so large that a score could overflow."""
    return math.isfinite(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def _update_state(state: HostState, name: str, cache: Tensor, update: Tensor, start: Tensor) -> Tensor:
    if not state.has_changed(name) or cache.is_inference():  # the saved value is the file's, and states may share it
        cache = dense_copy(cache)
    if name in state.known_finite and not _is_finite(update):
        del state.known_finite[name]
    state.overwrite(block_at(cache, update.shape, start), update)
    return cache


def _used_part(mask: Tensor) -> Tensor:
    seen = (mask != -math.inf).any((0, 1, 2)).nonzero()
    return mask.narrow(3, 0, int(seen[-1]) + 1 if len(seen) else 1)


def _trimmed_attention(
    state: HostState, names: tuple[str, str], scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, used: Tensor
) -> Tensor:
    # A NaN spoils the result even behind the mask, so only a cache without NaN can be trimmed.
    for name, cache in zip(names, (k, v)):
        if state.known_finite.get(name) is not cache:
            if not _is_finite(cache):
                return attention(q, k, v, mask, scale=scale, causal=False)
            state.known_finite[name] = cache
    count = used.shape[3]
    return attention(q, k.narrow(2, 0, count), v.narrow(2, 0, count), used, scale=scale, causal=False)


def bind_update(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    return BoundKernel(node, partial(_update_state, context.state, node.attrs["name"]), node.inputs)


def bind_used_part(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    return BoundKernel(node, _used_part, node.inputs)


def bind_attention(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    return BoundKernel(
        node, partial(_trimmed_attention, context.state, node.attrs["names"], node.attrs["scale"]), node.inputs
    )
