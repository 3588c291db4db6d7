"""Checks that go into a Graph for LiteRT, and tell when a call has met numbers that LiteRT gets wrong.

Its kernels may drop a NaN or turn an infinity into 3.4e38, some read another row for an index out of range, and an
integer division can kill the process. So wherever such a number can arise, the Graph gets one more boolean result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import partial, reduce

import numpy as np

from tico.ir import Builder, DType, Graph, Node, Op, Value, ops
from tico.ir.control import branch, loop
from tico.ir.digits import PRODUCTS, Digits

LARGEST = 3.4e38
"""Just below what LiteRT makes of an infinity."""


class NonFinite(IntEnum):
    """What a value may have got from a constant, such as a mask's -inf."""

    NOTHING = 0
    MINUS_INFINITY = 1
    CLAMPED = 2
    INFINITY = 3
    NAN = 4


_MOVING = {
    *(ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.CONCATENATION, ops.BROADCAST_TO, ops.TILE, ops.REVERSE_V2, ops.PAD),
    *(ops.MIRROR_PAD, ops.GATHER, ops.GATHER_ND, ops.GATHER_ELEMENTS, ops.DYNAMIC_UPDATE_SLICE, ops.SELECT_V2),
    ops.TRIM,
}
_PICKING = {ops.MAXIMUM, ops.MINIMUM, ops.REDUCE_MAX, ops.REDUCE_MIN, ops.MAX_POOL_2D, ops.TOPK_V2}
_COMPARING = {ops.EQUAL, ops.NOT_EQUAL, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL}
_COMPARING |= {ops.ARG_MAX, ops.ARG_MIN}
_DIVIDING = (ops.DIV, ops.FLOOR_DIV, ops.FLOOR_MOD)

_GROWING = {ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.SQUARE, ops.POW, ops.SUM, ops.MEAN, ops.REDUCE_PROD, ops.CUMSUM}
_GROWING |= PRODUCTS
_SHRINKING = {ops.DIV: 1, ops.LOG: 0, ops.LOG1P: 0, ops.SQRT: 0, ops.RSQRT: 0}
"""The operand from which each would make an ordinary number, if LiteRT's 3.4e38 stood for an infinity."""

_DOMAINS: dict[Op, tuple[Op, float]] = {
    ops.LOG: (ops.GREATER, 0),
    ops.RSQRT: (ops.GREATER, 0),
    ops.SQRT: (ops.GREATER_EQUAL, 0),
    ops.LOG1P: (ops.GREATER, -1),
    ops.EXP: (ops.LESS, 88),
    ops.EXPM1: (ops.LESS, 88),
}
"""Where the result is finite."""

_INDEXING: dict[Op, Callable[[Node], tuple[int, object]]] = {
    ops.GATHER: lambda node: (1, node.inputs[0].shape[node.attrs["axis"]]),
    ops.GATHER_ELEMENTS: lambda node: (1, node.inputs[0].shape[node.attrs["axis"]]),
    ops.GATHER_ND: lambda node: (1, node.inputs[0].shape[: node.inputs[1].static_shape[-1]]),
    ops.EXPERTS_IN: lambda node: (1, node.inputs[2].shape[0]),
    ops.EXPERTS_OUT: lambda node: (1, node.inputs[3].shape[0]),
    ops.SCATTER_ND: lambda node: (0, node.output.shape[: node.inputs[0].static_shape[-1]]),
}
"""Which operand holds the indices, and the sizes that they are below."""


_HIGHEST_RANK = 7


def why_refused(node: Node) -> str | None:
    """What LiteRT would abort on or get wrong whatever the numbers. What it refuses itself needs no mention."""
    values = (*node.inputs, *node.outputs)
    if any(value.rank > _HIGHEST_RANK for value in values):
        return f"has more than {_HIGHEST_RANK} axes"
    if any(int(value.numel) >= 2**31 for value in values):
        return "has more elements than LiteRT counts"
    if node.output.dtype.is_integer and node.attrs.get("activation", "NONE") != "NONE":
        return "applies an activation to integers"
    return None


def _non_finite_in(low: float, high: float) -> NonFinite:
    if math.isnan(low) or high == math.inf:
        return NonFinite.NAN if math.isnan(low) else NonFinite.INFINITY
    return NonFinite.MINUS_INFINITY if low == -math.inf else NonFinite.NOTHING


class _Watcher:
    def __init__(self, graph: Graph, g: Builder) -> None:
        self.g = g
        self._behind_a_layer = Digits(graph).behind_a_layer
        self._masks: set[Value] = set()
        """What the largest floats, as constants, lead to. Such a mask is no overflow."""
        self.checks: list[tuple[Value, str]] = []
        self._copies: dict[Value, Value] = {}
        self._non_finite: dict[Value, NonFinite] = {}

    def copy_of(self, old: Value) -> Value:
        if old not in self._copies:
            new = self._copies[old] = Value(old.shape, old.dtype, name=old.name, data=old.data)
            if old.data is not None and old.dtype.is_float and old.numel:
                low, high = map(float, old.data.tensor().aminmax())
                self._non_finite[new] = _non_finite_in(low, high)
                if not -LARGEST < low <= high < LARGEST:
                    self._masks.add(new)
        return self._copies[old]

    def add(self, node: Node) -> None:
        self.g.source, operands = node.source, list(map(self.copy_of, node.inputs))
        if node.op is ops.CHECK:  # `cpu` then says what failed
            self._copies[node.output] = operands[0]
            return self._require(operands[1:], node)
        if node.op.nests:
            return self._add_control(node, operands)
        conditions = [*self._make_safe(node, operands), *self._in_domain(node, operands)]
        made = self.g.node(node.op, *operands, **node.attrs)
        self._copies.update(zip(node.outputs, made.outputs))
        if node.op is ops.POW and node.output.dtype.is_float and operands[1].scalar not in (2, 3):
            conditions.append(self._is_finite(made.output))
        conditions += map(self._is_finite, self._may_overflow(node, made))
        self._require([*conditions, *self._follow_constants(made)], node)

    def _require(self, conditions: Iterable[Value], node: Node) -> None:
        for condition in conditions:
            whole = self.g.reduce(ops.REDUCE_ALL, self.g.reshape(condition, (-1,)), [0], keep_dims=True)
            self.checks.append((whole, f"{node.op} at {node.source}"))

    def _add_control(self, node: Node, operands: list[Value]) -> None:
        """Its Graphs are watched too, and it gets one more result: whether all their checks held."""
        self._require([self._is_finite(x) for x in operands if self._non_finite.get(x)], node)
        if node.op is ops.IF:
            sides = (partial(_Watcher.inline, node.attrs[side]) for side in ("then_branch", "else_branch"))
            *results, held = branch(self.g, operands[0], operands[1:], *sides)
        else:
            *results, _, held = _watched_loop(self.g, node, operands)
        self._copies.update(zip(node.outputs, results))
        self._require([held], node)

    @staticmethod
    def inline(graph: Graph, g: Builder, *operands: Value) -> list[Value]:
        """The outputs of a nested Graph, and then whether its checks held."""
        watcher = _Watcher(graph, g)
        watcher._copies.update(zip(graph.inputs, operands))
        for node in graph.nodes:
            watcher.add(node)
        outputs = [watcher.copy_of(x) for x in graph.outputs]
        watcher._require([watcher._is_finite(x) for x in outputs if watcher._non_finite.get(x)], graph.end)
        checks = [check for check, _ in watcher.checks] or [g.constant([True], DType.BOOL)]
        return [*outputs, reduce(partial(g.binary, ops.LOGICAL_AND), checks)]

    def _may_overflow(self, node: Node, made: Node) -> Iterator[Value]:
        """Every result before the first layer. Behind it that would be slow, so only where an overflow vanishes."""
        if not made.output.dtype.is_float:
            return
        is_padded_with_a_mask = node.op is ops.PAD and not abs(node.attrs["value"]) < LARGEST
        is_mask = is_padded_with_a_mask or not self._masks.isdisjoint(made.inputs)
        if is_mask and node.op not in (ops.SOFTMAX, ops.ATTENTION):
            self._masks.update(made.outputs)
        elif node.output not in self._behind_a_layer:
            yield from made.outputs if node.op in _GROWING else ()
        elif node.op in _SHRINKING and (x := made.inputs[_SHRINKING[node.op]]).data is None:
            yield x

    def _flat(self, x: Value) -> Value:
        return self.g.widen(self.g.reshape(x, (-1,)))

    def _is_finite(self, x: Value) -> Value:
        return self.g.less(self.g.op(ops.ABS, self._flat(x)), LARGEST)

    def _make_safe(self, node: Node, operands: list[Value]) -> Iterator[Value]:
        """Gives LiteRT harmless indices and divisors in place of others."""
        g = self.g
        if node.op in _INDEXING:
            place, sizes = _INDEXING[node.op](node)
            given, last = operands[place], np.subtract(sizes, 1)  # type: ignore[call-overload]
            if given.data is None or ((numbers := given.data.array()) < 0).any() or (numbers > last).any():
                rows = g.reshape(given, (-1, last.size))
                safe = g.clamp(rows, 0, g.constant(last, given.dtype))
                operands[place] = g.reshape(safe, given.shape)
                yield g.equal(safe, rows)
        elif node.op in _DIVIDING and node.output.dtype.is_integer and operands[1].scalar in (None, 0, -1):
            a, b = (g.reshape(g.broadcast_to(x, node.output.shape), (-1,)) for x in operands)
            fine = g.binary(ops.NOT_EQUAL, b, 0)
            if a.dtype in (DType.INT32, DType.INT64):
                lowest = int(np.iinfo(a.dtype.storage).min)
                fits = g.binary(ops.LOGICAL_OR, g.binary(ops.NOT_EQUAL, b, -1), g.binary(ops.NOT_EQUAL, a, lowest))
                fine = g.binary(ops.LOGICAL_AND, fine, fits)
            operands[1] = g.reshape(g.select(fine, b, 1), node.output.shape)
            yield fine

    def _in_domain(self, node: Node, operands: list[Value]) -> Iterator[Value]:
        if node.op in _DOMAINS:
            comparison, bound = _DOMAINS[node.op]
            yield self.g.binary(comparison, self._flat(operands[0]), bound)
        elif node.op in _DIVIDING and node.output.dtype.is_float:
            if operands[1].data is None or not operands[1].data.array().all():
                yield self.g.binary(ops.NOT_EQUAL, self._flat(operands[1]), 0)
        elif node.op is ops.CAST and operands[0].dtype.is_float and node.output.dtype.is_integer:
            x, limits = self._flat(operands[0]), np.iinfo(node.output.dtype.storage)  # LiteRT saturates, PyTorch wraps
            yield self.g.binary(ops.LOGICAL_AND, self.g.greater(x, limits.min - 1.0), self.g.less(x, limits.max + 1.0))
        elif node.op is ops.RIGHT_SHIFT:
            count = self.g.cast(self._flat(operands[1]), DType.INT32)
            yield self.g.equal(self.g.clamp(count, 0, 8 * node.output.dtype.itemsize - 1), count)
        elif node.op in (ops.LAYER_NORM, ops.RMS_NORM) and not node.attrs["epsilon"] > 0:
            yield self._is_finite(self.g.clone_with(node, operands[0]))

    def _follow_constants(self, node: Node) -> Iterator[Value]:
        """A constant's infinity is harmless while it is moved, compared, or added to scores."""
        non_finite = {x: self._non_finite[x] for x in node.inputs if self._non_finite.get(x)}
        padding = [_non_finite_in(node.attrs["value"], node.attrs["value"])] if node.op is ops.PAD else []
        worst = max([NonFinite.NOTHING, *non_finite.values(), *padding])
        if not worst or (node.op in _COMPARING and NonFinite.CLAMPED not in non_finite.values()):
            return
        hides = worst <= NonFinite.CLAMPED
        masks = node.inputs if node.op is ops.SOFTMAX else node.inputs[3:] if node.op is ops.ATTENTION else ()
        is_cast = node.op is ops.CAST and node.output.dtype.is_float
        if node.op in _MOVING or is_cast or (node.op in _PICKING and worst is not NonFinite.NAN):
            self._non_finite[node.output] = worst
        elif node.op is ops.ADD and hides:
            self._non_finite[node.output] = NonFinite.CLAMPED
        elif hides and masks and tuple(non_finite) == masks:
            if node.op is ops.SOFTMAX or worst is NonFinite.CLAMPED:  # attention itself sees to a row of true -inf
                yield self._is_finite(self.g.reduce(ops.REDUCE_MAX, node.inputs[-1], [-1]))
        else:
            yield from map(self._is_finite, non_finite)


def _watched_loop(g: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
    """It also carries its condition, which can then be watched, and whether all checks held. It ends if not."""
    count = len(node.outputs)

    def body(g: Builder, *given: Value) -> list[Value]:
        shared = given[count + 2 :]
        *carried, stepped = _Watcher.inline(node.attrs["body"], g, *given[:count], *shared)
        goes_on, tested = _Watcher.inline(node.attrs["condition"], g, *carried, *shared)
        return [*carried, goes_on, g.binary(ops.LOGICAL_AND, stepped, tested)]

    def condition(g: Builder, *given: Value) -> list[Value]:
        return [g.binary(ops.LOGICAL_AND, g.reshape(given[count], (1,)), given[count + 1])]

    first = _Watcher.inline(node.attrs["condition"], g, *operands)
    return loop(g, [*operands[:count], *first], operands[count:], condition, body)


def watched(graph: Graph) -> tuple[Graph, list[str]]:
    """`graph` with its state as further inputs and outputs, and then the checks. Also what each check is about."""
    watcher = _Watcher(graph, Builder())
    for node in graph.nodes:
        watcher.add(node)
    inputs = [watcher.copy_of(value) for value in (*graph.inputs, *graph.state_before.values())]
    outputs = [*map(watcher.copy_of, graph.end.inputs), *(check for check, _ in watcher.checks)]
    for place, value in enumerate(inputs):
        value.name = f"input_{place}"
    return Graph(inputs, watcher.g.nodes, outputs), [about for _, about in watcher.checks]
