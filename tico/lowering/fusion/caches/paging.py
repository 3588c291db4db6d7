"""A paged cache in the two forms that ttnn has kernels for: a token of each sequence, and whole pages of one."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tico.ir import Builder, Data, Graph, Node, Rewrite, Rewriter, Type, Value, ops, rewrites
from tico.ir.data import ZeroData
from tico.ir.graph import replace_uses
from tico.ir.ops.declare import fused
from tico.lowering.fusion.attention.heads import HEADS, HEADS_FIRST
from tico.lowering.fusion.attention.qkv import SPLIT_HEADS
from tico.lowering.fusion.attention.rotary import ROTARY
from tico.program.specs import TILE_SIZE, round_up

_PAGED = (ops.PAGED_WRITE, ops.PAGED_ATTENTION)
_LARGEST_HEAD, _MOST_HEADS, _LARGEST_CHUNK = 256, 64, 128


def _positions(node: Node) -> tuple[Value, tuple[int, ...]]:
    _, cache, start, pages = _operands(node)
    return start, (pages.static_shape[1] * cache.static_shape[2],)


@fused()
def SPLIT_TOKENS(x: Value, *, heads: int, key_heads: int) -> list[Type]:
    """As SPLIT_HEADS of [1, N, ...], with the tokens first: [1, N, H, D] and twice [1, N, G, D]."""
    size = x.shape[2] // (heads + 2 * key_heads)
    return [Type((1, x.shape[1], count, size), x.dtype) for count in (heads, key_heads, key_heads)]


@fused()
def ROTATE_TOKENS(x: Value, cos: Value, sin: Value) -> Type:
    """As ROTARY, for x [1, N, H, D] and tables [1, 1, N, D]."""
    return x.type


@fused(indices=_positions)
def WRITE_TOKENS(cache: Value, rows: Value, start: Value, pages: Value) -> Type:
    """As PAGED_WRITE, for rows [1, N, G, D]."""
    return cache.type


@fused(indices=_positions)
def ATTEND_TOKENS(q: Value, *others: Value, scale: float, window: int) -> Type:
    """As PAGED_ATTENTION, for q [1, N, H, D]."""
    return q.type


@fused(indices=ops.PAGED_WRITE.indices)
def FILL_PAGES(cache: Value, rows: Value, start: Value, pages: Value) -> Type:
    """As PAGED_WRITE, for one sequence that starts at a multiple of `chunk_of`."""
    return cache.type


@fused(indices=ops.PAGED_ATTENTION.indices)
def ATTEND_CHUNK(q: Value, *others: Value, scale: float, window: int) -> Type:
    """As PAGED_ATTENTION, under the same condition."""
    return q.type


def is_paged(state: Value) -> bool:
    return any(node.op in (*_PAGED, WRITE_TOKENS, ATTEND_TOKENS, FILL_PAGES, ATTEND_CHUNK) for node in state.uses)


def chunk_of(x: Value, cache: Value, pages: Value) -> int:
    """The kernel goes through queries and keys in chunks of so many. They divide the start, and all that it reads."""
    return math.gcd(x.static_shape[2], pages.static_shape[1] * cache.static_shape[2], _LARGEST_CHUNK)


def _operands(node: Node) -> tuple[Value, Value, Value, Value]:
    """The tokens, a cache, the start and the page table."""
    if node.op in (ops.PAGED_WRITE, FILL_PAGES, WRITE_TOKENS):
        return node.inputs[1], node.inputs[0], node.inputs[2], node.inputs[3]
    return node.inputs[0], node.inputs[1], node.inputs[3], node.inputs[4]


def _multiple_for(node: Node) -> int:
    x, cache, _, pages = _operands(node)
    return chunk_of(x, cache, pages) if node.op in (ops.PAGED_ATTENTION, ATTEND_CHUNK) else cache.static_shape[2]


def assumed_multiples(graph: Graph) -> dict[int, int]:
    """For each input that fusion has taken to start a chunk, the number that has to divide it."""
    multiples: dict[int, int] = {}
    for node in graph.nodes:
        if node.op in (FILL_PAGES, ATTEND_CHUNK) and (start := _operands(node)[2]).data is None:
            place = graph.inputs.index(start)
            multiples[place] = math.lcm(multiples.get(place, 1), _multiple_for(node))
    return multiples


def fuse_pages(graph: Graph, assumes_alignment: bool) -> list[Rewrite]:
    """What has no such form keeps its decomposition, whose cost goes by the size of the cache."""

    def fuse(g: Rewriter, node: Node) -> Value | None:
        x, cache, start, _ = _operands(node)
        (_, heads, tokens, size), page_size = x.static_shape, cache.static_shape[2]
        if page_size % TILE_SIZE or size % TILE_SIZE or size > _LARGEST_HEAD or not _has_kernel(graph, node):
            return None
        if tokens == start.shape[0]:
            return _for_tokens(g, node) if tokens <= TILE_SIZE and heads <= _MOST_HEADS else None
        if start.shape != (1,) or tokens % page_size:
            return None
        is_aligned = assumes_alignment and start in graph.inputs
        if not (is_aligned or (start.data is not None and start.scalar % _multiple_for(node) == 0)):
            return None
        return (
            g.op(FILL_PAGES, *node.inputs)
            if node.op is ops.PAGED_WRITE
            else g.op(ATTEND_CHUNK, *node.inputs, **_attrs(node))
        )

    is_paged = any(node.op in _PAGED for node in graph.nodes)
    return [drop_idle_limits, Rewrite("fuse_pages", frozenset(_PAGED), fuse)] if is_paged else []


def _has_kernel(graph: Graph, node: Node) -> bool:
    if node.op is ops.PAGED_WRITE:
        return graph.state_replaced_by(node) is not None  # the kernels write in place
    return node.inputs[1].shape == node.inputs[2].shape and not node.attrs["cap"] and not node.attrs["chunk"]


def _attrs(attention: Node) -> dict[str, float]:
    return {name: attention.attrs[name] for name in ("scale", "window")}


@rewrites(ops.PAGED_ATTENTION)
def drop_idle_limits(g: Builder, node: Node) -> Value | None:
    """Leave out a window or a chunk that is as long as the page table."""
    reach = node.inputs[4].static_shape[1] * node.inputs[1].static_shape[2]
    idle = {name: 0 for name in ("window", "chunk") if node.attrs[name] >= reach}
    return g.clone_with(node, *node.inputs, **idle) if idle else None


def _for_tokens(g: Rewriter, node: Node) -> Value:
    """Put the tokens first, as the decode kernels want them.

    Before: y = paged_attention(rotary(split_heads(x)[0]), ...)
    After:  y = transpose(attend_tokens(rotate_tokens(split_tokens(x)[0]), ...))
    """
    if node.op is ops.PAGED_WRITE:
        cache, rows, *places = node.inputs
        return g.op(WRITE_TOKENS, cache, _tokens_first(g, rows), *places)
    q, *others = node.inputs
    return g.transpose(g.op(ATTEND_TOKENS, _tokens_first(g, q), *others, **_attrs(node)), HEADS_FIRST)


def _tokens_first(g: Rewriter, x: Value) -> Value:
    node, (_, heads, tokens, size) = x.node, x.static_shape
    if node is None or (len(x.uses) > 1 and node.op is not SPLIT_HEADS):
        return g.transpose(x, HEADS_FIRST)
    if node.op is SPLIT_HEADS:
        if (key := (SPLIT_TOKENS, node)) not in g.memo:
            g.memo[key] = g.node(SPLIT_TOKENS, *node.inputs, **node.attrs)
        return g.memo[key].outputs[node.outputs.index(x)]
    if node.op is HEADS:
        return g.reshape(g.narrow(node.inputs[0], -1, node.attrs["start"], heads * size), (1, tokens, heads, size))
    if node.op is ops.TRANSPOSE and node.attrs["perm"] == HEADS_FIRST:
        return node.inputs[0]
    if node.op is ops.RMS_NORM:
        return g.clone_with(node, _tokens_first(g, node.inputs[0]), *node.inputs[1:])
    has_kernel = size == TILE_SIZE or size % (2 * TILE_SIZE) == 0
    if node.op is ROTARY and has_kernel and all(table.shape == (1, 1, tokens, size) for table in node.inputs[1:]):
        return g.op(ROTATE_TOKENS, _tokens_first(g, node.inputs[0]), *node.inputs[1:])
    return g.transpose(x, HEADS_FIRST)


def pad_pages(graph: Graph, state: Mapping[str, Data]) -> dict[str, Data]:
    """Give blank caches heads of whole tiles, keys and values alike. Returns the first values that go with that."""
    names = {x: name for name, x in graph.state_before.items() if isinstance(state.get(name), ZeroData)}
    nodes = [node for node in graph.nodes if node.op in _PAGED]
    sizes: dict[Value, int] = {}
    for node in nodes:
        caches = [_before_writes(x) for x in (node.inputs[:1] if node.op is ops.PAGED_WRITE else node.inputs[1:3])]
        if not all(x in names for x in caches):
            return dict(state)
        sizes |= dict.fromkeys(caches, round_up(max(sizes.get(x, x.static_shape[3]) for x in caches)))
    if all(x.shape[3] == size for x, size in sizes.items()):
        return dict(state)
    for x, size in sizes.items():
        x.shape = (*x.shape[:3], size)
    graph.nodes = [made for node in graph.nodes for made in (_padded(node) if node.op in _PAGED else _cut(node))]
    return {**state, **{names[x]: ZeroData(x.static_shape, x.dtype) for x in sizes}}


def _before_writes(cache: Value) -> Value:
    write = cache.made_by(ops.PAGED_WRITE)
    return _before_writes(write.inputs[0]) if write else cache


def _cut(node: Node) -> list[Node]:
    """`node`, unless it gathers pages of a cache that has been widened. It then leaves out their padding."""
    if node.op is not ops.GATHER or not node.inputs[0].made_by(ops.PAGED_WRITE):
        return [node]
    g = Builder(node.source)
    replace_uses(node.output, g.narrow(g.clone_with(node, *node.inputs), -1, 0, node.output.shape[-1]))
    node.remove()
    return g.nodes


def _padded(node: Node) -> list[Node]:
    """The nodes that stand for `node`, whose caches have been widened."""
    g, (x, cache, _, _) = Builder(node.source), _operands(node)
    wide = g.pad(x, [(0, 0)] * 3 + [(0, cache.shape[3] - x.shape[3])], 0)
    result = g.clone_with(node, *(wide if y is x else y for y in node.inputs))
    replace_uses(node.output, result if node.op is ops.PAGED_WRITE else g.narrow(result, 3, 0, node.output.shape[3]))
    node.remove()
    return g.nodes
