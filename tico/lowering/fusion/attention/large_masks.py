"""Attention over long sequences, where a mask of queries by keys would outgrow all else."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tico.ir import Builder, DType, Node, Op, Value, ops, rewrites
from tico.program.calls.attention import HIDDEN
from tico.program.specs import round_up
from tico.rewrites.constants.folding import Derived, folded

LOWEST = -(2.0**90)
"""What the lowest finite masks become. A key with it still has more weight than a HIDDEN one."""

_SMALL_MASK = 1 << 20
_MOST_STEPS = 200
_ABSORBING, _SATURATION = -(2.0**16), 2.0**40
_ORDERINGS = {
    ops.LESS: np.less,
    ops.LESS_EQUAL: np.less_equal,
    ops.GREATER: np.greater,
    ops.GREATER_EQUAL: np.greater_equal,
}
_DECIDING = {ops.LOGICAL_AND: False, ops.LOGICAL_OR: True, ops.ADD: -math.inf, ops.MUL: 0}
"""The operand that is the result, whatever the other one is."""


def finite_mask(g: Builder, mask: Value) -> Value:
    """ttnn divides a mask by the scale and subtracts a maximum, so -inf and float32's lowest would give NaN."""
    wide = g.widen(mask)
    return g.select(g.equal(wide, -math.inf), HIDDEN, g.binary(ops.MAXIMUM, wide, LOWEST))


@rewrites(ops.ATTENTION)
def shrink_mask(g: Builder, node: Node) -> Value | None:
    """Take a large mask apart into the kernel's own causal one and a number for each key, which joins that key.

    Before: y = attention(q, k, v, where(tril(ones) & keep[:, None, None], 0, -inf))
    After:  y = attention(cat(q, 1), cat(k, where(keep, 0, -2**100)), where(keep, v, 0), causal=True)
    """
    q, k, v, *masks = node.inputs
    queries, scale = q.static_shape[2], node.attrs["scale"]
    if not _is_large(node) or not scale > 0:
        return None
    splitter = _Splitter(g)
    if (sides := splitter.sides(masks[0])) is None:
        return None
    is_causal = sides.past is not sides.future
    # A finite number would not hide the future from a query whose whole past is hidden.
    hiding = -1e9 if sides.past.scalar == 0 else -math.inf
    if is_causal and not (sides.future.scalar is not None and sides.future.scalar <= hiding):
        return None
    if sides.past.scalar != 0:
        if sides.past.shape[1] not in (1, k.shape[1]):
            return None
        q, k, v = _with_mask_in_the_keys(g, q, k, v, sides.past, scale)
    # The kernel's diagonal starts at the first key, so queries that continue a sequence get rows in front.
    ahead = (splitter.offset or 0) if is_causal else 0
    result = g.clone_with(node, g.pad(q, [(0, 0), (0, 0), (ahead, 0), (0, 0)]), k, v, causal=is_causal)
    return g.cast(g.narrow(result, 2, ahead, queries), node.output.dtype)


def _is_large(attention: Node) -> bool:
    """A smaller mask is cheaper to expand, once for all layers, than to join to the keys of each."""
    q, k, _, *masks = attention.inputs
    expanded = math.prod(masks[0].static_shape[:2]) * q.static_shape[2] * k.static_shape[2] if masks else 0
    return expanded > max(_SMALL_MASK, 2 * int(q.numel), 2 * int(k.numel))


def _with_mask_in_the_keys(g: Builder, q: Value, k: Value, v: Value, mask: Value, scale: float) -> list[Value]:
    """A hidden key gets a value of zeros, which is what a query that sees no key is to give."""
    q, k, v = (g.widen(x) for x in (q, k, v))
    column = g.div(g.widen(g.reshape(mask, (*mask.shape[:2], -1, 1))), scale)
    # The kernel cuts a score to 10 bits, so one that is added to a large number must vanish in it and not move it.
    large = g.binary(ops.MAXIMUM, g.mul(column, _SATURATION), LOWEST)
    is_hidden = g.equal(g.reshape(mask, column.shape), -math.inf)
    column = g.select(is_hidden, HIDDEN, g.select(g.less(column, _ABSORBING), large, column))
    size = q.static_shape[3]
    first = g.constant(np.eye(1, round_up(size + 1) - size), q.dtype)
    extra = (
        g.broadcast_to(part, (*x.shape[:3], first.shape[1])) for x, part in ((q, first), (k, g.mul(column, first)))
    )
    return [*(g.concat(pair, 3) for pair in zip((q, k), extra)), g.select(is_hidden, 0, v)]


class _Sides(NamedTuple):
    """What a value is up to the diagonal and beyond it, each of rank 4 and the same for all queries."""

    past: Value
    future: Value


def _producer(x: Value) -> Node | None:
    return x.data.node if isinstance(x.data, Derived) else x.node


class _Splitter:
    """Reads a mask's operators, and computes nothing that has both queries and keys."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._steps = 0
        self.offset: int | None = None
        """The past of query i ends with key i + offset."""

    def sides(self, x: Value) -> _Sides | None:
        self._steps += 1
        if x.rank > 4 or self._steps > _MOST_STEPS:
            return None
        rows, columns = (1, 1, *x.static_shape)[-2:]
        if rows == 1 or (columns == 1 and x.data is not None):
            # A recipe's operands are not to get readers, which would keep this graph alive with the weights.
            side = self._simplest(Value.constant(x.data) if x.data is not None else x)
            return _Sides(side, side) if side.shape[2] == 1 else None
        if (node := _producer(x)) is None:
            return None
        if node.op in _ORDERINGS and (diagonal := self._diagonal(node)):
            return diagonal
        if node.op not in (*ops.ELEMENTWISE, ops.BROADCAST_TO, ops.RESHAPE):
            return None
        operands = [sides for operand in node.inputs if (sides := self.sides(operand))]
        if len(operands) < len(node.inputs) or (node.op is ops.RESHAPE and not _only_adds_axes(node, *operands)):
            return None
        past = self._applied(node, [sides.past for sides in operands])
        is_flat = all(sides.past is sides.future for sides in operands)
        return _Sides(past, past if is_flat else self._applied(node, [sides.future for sides in operands]))

    def _op(self, op: Op, *operands: Value, **attrs: object) -> Value:
        node = self._g.node(op, *operands, **attrs)
        return (folded(node) or node.outputs)[0]

    def _simplest(self, x: Value) -> Value:
        """At rank 4, and as one number if it is a constant of equal ones."""
        if x.data is not None and ((numbers := x.data.array()) == numbers.flat[0]).all():
            return self._g.constant(numbers.flat[:1].reshape(1, 1, 1, 1), x.dtype)
        return x if x.rank == 4 else self._op(ops.RESHAPE, x, shape=(1,) * (4 - x.rank) + x.shape)

    def _applied(self, node: Node, operands: list[Value]) -> Value:
        first = operands[0]
        if node.op is ops.BROADCAST_TO or (node.op is ops.RESHAPE and first.shape[:2] == (1, 1)):
            return first
        if node.op is ops.RESHAPE:
            return self._op(ops.RESHAPE, first, shape=(1, 1, *node.output.shape[:-2])[-2:] + first.shape[2:])
        if node.op is ops.SELECT_V2 and first.scalar is not None:
            return operands[1 if first.scalar else 2]
        if node.op in _DECIDING and node.attrs.get("activation", "NONE") == "NONE":
            for x in operands:
                if x.scalar == _DECIDING[node.op]:
                    return x
        return self._simplest(self._op(node.op, *operands, **node.attrs))

    def _diagonal(self, comparison: Node) -> _Sides | None:
        """The sides of a comparison of the key's number with the query's."""
        a, b = map(_as_linear, comparison.inputs)
        if a is None or b is None:
            return None
        per_row, slope, start = a - b
        if abs(slope) != 1 or per_row != -slope or not start.is_integer():
            return None
        before, at, after = (bool(_ORDERINGS[comparison.op](slope * step, 0)) for step in (-1, 0, 1))
        offset = int(-start * slope) - (at != before)
        if offset < 0 or self.offset not in (None, offset):
            return None
        self.offset = offset
        return _Sides(*(self._g.constant([[[[side]]]], DType.BOOL) for side in (before, after)))


def _only_adds_axes(reshape: Node, sides: _Sides) -> bool:
    old = reshape.inputs[0].static_shape
    fits = all(math.prod(side.static_shape[:2]) in (1, math.prod(old[:-2])) for side in sides)
    return fits and old[-2:] == reshape.output.shape[-2:]


def _as_linear(x: Value) -> np.ndarray | None:
    """[a, b, c] if the constant `x` is `a * row + b * column + c`."""
    rows, columns = (1, 1, *x.static_shape)[-2:]
    if x.data is None or x.numel != rows * columns or x.dtype.itemsize < 4:
        return None
    if 1 in (rows, columns):
        numbers = x.data.array().ravel().astype(np.float64)
        step = numbers[1] - numbers[0] if len(numbers) > 1 else 0
        is_even = np.isfinite(numbers).all() and (np.diff(numbers) == step).all()
        return np.array([step * (rows > 1), step * (columns > 1), numbers[0]]) if is_even else None
    node = _producer(x)
    if node is None or node.op not in (ops.ADD, ops.SUB) or node.attrs["activation"] != "NONE":
        return None
    a, b = map(_as_linear, node.inputs)
    return None if a is None or b is None else a + b if node.op is ops.ADD else a - b
