"""Rotary position embedding that turns neighbours, as a product of complex numbers does."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tico.ir import Builder, DType, Node, Op, Rewriter, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.rewrites.match import before_reshapes, either_order, plain

_HEADS_FIRST = (0, 2, 1, 3)
_LONGEST_CHAIN = 8


@fused()
def ROTARY_PAIRS(x: Value, cos: Value, sin: Value) -> Type:
    """`x * cos + [-x1, x0, -x3, x2, ...] * sin`, for x [B, H, S, D] and tables that broadcast to it."""
    return x.type


@rewrites(ops.CONCATENATION)
def fuse_rotary_pairs(g: Rewriter, node: Node) -> Value | None:
    """Find the rotation of each pair of neighbours.

    Before: a, b = x[..., 0::2], x[..., 1::2]
            y = stack([a * cos - b * sin, a * sin + b * cos], -1)
    After:  y = rotary_pairs(x, cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1))
    """
    y = node.output
    is_stack = node.attrs["axis"] == y.rank - 1 and [x.shape[-1] for x in node.inputs] == [1, 1]
    if not is_stack or not y.dtype.is_float or not y.numel:
        return None
    real, imag = map(before_reshapes, node.inputs)
    for a, b, *tables in _factors(real, imag) if 1 <= real.rank <= 4 else ():
        if a.shape == b.shape == real.shape == imag.shape and (x := _interleaving(g, a, b)) is not None:
            return g.reshape(_rotated(g, g.at_rank(x, 4), tables), y.shape)
    return None


def _same(a: Value, b: Value) -> bool:
    return a is b or (a.data is not None and b.data is not None and a.type == b.type and a.data.key == b.data.key)


def _products(x: Value, op: Op) -> list[Node]:
    node = plain(x, op, alone=True)
    return [product for term in node.inputs if (product := plain(term, ops.MUL, alone=True))] if node else []


def _multiplies(product: Node, a: Value, b: Value) -> bool:
    return any(_same(x, a) and _same(y, b) for x, y in either_order(product))


def _factors(real: Value, imag: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Each (a, b, c, d) for which these are the parts of (a + ib)(c + id)."""
    difference, total = _products(real, ops.SUB), _products(imag, ops.ADD)
    for a, c in either_order(difference[0]) if len(difference) == len(total) == 2 else ():
        for b, d in either_order(difference[1]):
            if any(_multiplies(first, a, d) and _multiplies(second, b, c) for first, second in (total, total[::-1])):
                yield a, b, c, d


def _interleaving(g: Builder, a: Value, b: Value) -> Value | None:
    """The tensor whose even elements are `a` and whose odd ones are `b`, if they were cut from one."""
    even, odd = (before_reshapes(x).made_by(ops.SLICE) for x in (a, b))
    if even is None or odd is None or even.inputs[0] is not odd.inputs[0]:
        return None
    begin, size, step = (even.attrs[name] for name in ("begin", "size", "step"))
    if odd.attrs != {**even.attrs, "begin": (*begin[:-1], begin[-1] + 1)} or (size[-1] != 1 and step[-1] != 2):
        return None
    both = g.slice(even.inputs[0], begin, (*size[:-1], 2 * size[-1]), (*step[:-1], 1))
    return g.reshape(before_reshapes(both), (*a.shape[:-1], 2 * a.shape[-1]))


def _rotated(g: Rewriter, x: Value, tables: list[Value]) -> Value:
    """Where the positions come before the heads, the two swap places, as the attention that follows wants anyway."""
    *_, positions, heads, _ = (1, 1, 1, *ops.broadcast_shapes(*(table.shape for table in tables)))
    order = _HEADS_FIRST if heads == 1 and positions == x.shape[1] and x.shape[2] != 1 else (0, 1, 2, 3)
    for table in tables:  # every layer has the same ones
        if (table, order) not in g.memo or not g.memo[table, order].uses:
            doubled = _doubled_early(g, table) if _is_doubled_free(table) else _doubled(g, table)
            shape = (1,) * (4 - doubled.rank) + doubled.shape
            g.memo[table, order] = g.reshape(doubled, [shape[axis] for axis in order])
    return g.transpose(g.op(ROTARY_PAIRS, g.transpose(x, order), *(g.memo[table, order] for table in tables)), order)


def _doubled(g: Builder, table: Value) -> Value:
    """With each element of a row twice."""
    if table.shape[-1:] in ((), (1,)):
        return table
    return g.gather(table, g.constant(np.arange(table.static_shape[-1]).repeat(2), DType.INT32), -1)


def _keeps_columns(node: Node) -> bool:
    if node.op is ops.GATHER:
        return node.attrs["axis"] < node.inputs[0].rank - 1
    return node.op in ops.ELEMENTWISE or (
        node.op is ops.RESHAPE and node.inputs[0].shape[-1:] == node.output.shape[-1:]
    )


def _is_doubled_free(x: Value, steps: int = _LONGEST_CHAIN) -> bool:
    """Whether its columns come from constants alone, as in `cos(positions * frequencies)`."""
    if x.data is not None or x.shape[-1:] in ((), (1,)):
        return True
    if x.node is None or not steps or not _keeps_columns(x.node):
        return False
    return all(_is_doubled_free(y, steps - 1) for y in x.node.inputs[: 1 if x.node.op is ops.GATHER else None])


def _doubled_early(g: Rewriter, x: Value) -> Value:
    """The same table, computed from doubled constants."""
    node = x.node
    if node is None or x.shape[-1:] in ((), (1,)):
        return _doubled(g, x)
    if x not in g.memo or not g.memo[x].uses:
        count = 1 if node.op is ops.GATHER else len(node.inputs)
        operands = [*(_doubled_early(g, y) for y in node.inputs[:count]), *node.inputs[count:]]
        shape = {"shape": (*x.shape[:-1], 2 * x.shape[-1])} if node.op is ops.RESHAPE else {}
        source, g.source = g.source, node.source
        g.memo[x], g.source = g.clone_with(node, *operands, **shape), source
    return g.memo[x]
