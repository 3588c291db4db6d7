"""A paged cache in the state: it is written in place, and the layers share the work of finding its rows."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from tico.devices.cpu.aliases import Aliases
from tico.devices.cpu.binding import BoundKernel, Context
from tico.devices.host import HostState
from tico.ir import Graph, Node, Op, Rewrite, Rewriter, Value, ops
from tico.kernels.paged import Step, attend, by_head

FIND_ROWS = Op("PAGED_ATTENTION", lambda start, pages, **attrs: start.type)
"""Its result is no tensor, but the Step that the next two read."""
WRITE_ROWS = Op("PAGED_WRITE", lambda cache, rows, step, *, name: cache.type)
ATTEND = Op("PAGED_ATTENTION", lambda *operands, result, **attrs: result)


def paged_rewrites(graph: Graph) -> list[Rewrite]:
    def write_in_place(g: Rewriter, node: Node) -> Value | None:
        cache, rows, start, pages = node.inputs
        if (name := graph.state_replaced_by(node)) is None:
            return None
        return g.op(WRITE_ROWS, cache, rows, _step(g, rows, cache, start, pages, 0, 0), name=name)

    return [
        Rewrite("write_pages_in_place", frozenset({ops.PAGED_WRITE}), write_in_place),
        Rewrite("share_steps", frozenset({ops.PAGED_ATTENTION}), _share_steps),
    ]


def _step(g: Rewriter, x: Value, cache: Value, start: Value, pages: Value, window: int, chunk: int) -> Value:
    attrs = {"tokens": x.shape[2], "cache": cache.shape[:3], "window": window, "chunk": chunk}
    if (key := (FIND_ROWS, start, pages, *attrs.values())) not in g.memo:
        g.memo[key] = g.op(FIND_ROWS, start, pages, **attrs)
    return g.memo[key]


def _share_steps(g: Rewriter, node: Node) -> Value:
    (q, keys, values, start, pages, *sinks), attrs = node.inputs, node.attrs
    step = _step(g, q, keys, start, pages, attrs["window"], attrs["chunk"])
    return g.op(ATTEND, step, q, keys, values, *sinks, result=node.output.type, scale=attrs["scale"], cap=attrs["cap"])


def _own_copy(cache: Tensor, is_blank: bool) -> Tensor:
    """With the heads outermost. numpy's zeros take memory only as they are written, where torch's take it at once."""
    count, heads, length, size = cache.shape
    memory = torch.from_numpy(np.zeros(cache.numel() * cache.itemsize, np.uint8)).view(cache.dtype)
    copy = memory.view(heads, count, length, size).transpose(0, 1)
    return copy if is_blank else copy.copy_(cache)


def _write_rows(state: HostState, name: str, cache: Tensor, rows: Tensor, step: Step) -> Tensor:
    if not state.has_changed(name) or not cache.transpose(0, 1).is_contiguous() or cache.is_inference():
        cache = _own_copy(cache, state.is_blank(name))
    state.overwrite_rows(by_head(cache), step.slots, rows[0])
    return cache


def bind_find_rows(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    return BoundKernel(node, partial(Step, **node.attrs), node.inputs)


def bind_write_rows(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    return BoundKernel(node, partial(_write_rows, context.state, node.attrs["name"]), node.inputs)


def bind_attend(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    return BoundKernel(node, partial(attend, scale=node.attrs["scale"], cap=node.attrs["cap"]), node.inputs)
