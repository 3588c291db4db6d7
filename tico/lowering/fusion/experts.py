"""A mixture of experts in static shapes, as a stack of *lanes*: in each, one expert multiplies all tokens.

There is a lane for each expert, or with few tokens one for each choice. The gate is computed in every lane. A lane's
rows are then scaled by their token's score, which is 0 for a token that is not the lane's, and the lanes are summed.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tico.ir import Builder, DType, Node, Type, Value, ops, rewrites
from tico.ir.decompositions.experts import chosen_products, summed_products
from tico.ir.ops.declare import fused
from tico.program.specs import TILE_SIZE

Cut = Callable[[Value], Value]
"""From a constant with an entry for each expert, on its first axis, to the entries of those that a chip holds."""

_MOST_ELEMENTS = 1 << 27
"""Of a tensor with all lanes. More tokens are taken a part at a time."""
_MOST_CHOICES_AN_EXPERT = 0.4
"""With more, so many choices name the same expert that a lane for each expert costs less."""


@fused(indices=lambda node: (node.inputs[0], (node.attrs["experts"],)))
def CHOICES(choices: Value, *, experts: int) -> Type:
    """Its operand. What leads to it is a router."""
    return choices.type


@fused()
def EACH_EXPERT(x: Value, weights: Value, uses: Value, *, density: float) -> Type:
    """x [E or 1, T, I] times weights [E, I, O]. Where `uses` [E] is 0, the product may be left as zeros.

    `density` is the share of the experts that is expected to be used.
    """
    return Type((weights.shape[0], x.shape[1], weights.shape[2]), x.dtype)


@fused()
def LISTED_EXPERTS(x: Value, weights: Value, listed: Value) -> Type:
    """x [L or 1, T, I] times `weights[listed]`, for weights [E, I, O] and `listed` [L]."""
    return Type((listed.shape[0], x.shape[1], weights.shape[2]), x.dtype)


class _ByExpert:
    """The lanes for some tokens. `hits` [lanes, T, K] is 1 where a choice is the lane's, and 0 elsewhere."""

    def __init__(self, g: Builder, choices: Value, experts: int, dtype: DType, cut: Cut = lambda x: x) -> None:
        self.g, self._cut, (tokens, count) = g, cut, choices.static_shape
        # A single number would go into the call, which has to be the same on all chips.
        numbers = cut(g.constant(np.arange(experts).repeat(count).reshape(experts, 1, count), DType.INT32))
        self.hits = g.cast(g.equal(g.unsqueeze(g.cast(choices, DType.INT32), 0), numbers), dtype)
        self._uses = g.reduce(ops.SUM, self.hits, [1, 2])
        self._density = 1 - (1 - min(count / experts, 1)) ** tokens

    def product(self, x: Value, weights: Value) -> Value:
        return self.g.op(EACH_EXPERT, x, self._cut(weights), self._uses, density=self._density)

    def bias(self, bias: Value) -> Value:
        return self._cut(bias)


class _ByChoice:
    def __init__(self, g: Builder, choices: Value, dtype: DType) -> None:
        self.g, self._listed = g, g.reshape(choices, (-1,))
        self.hits = g.constant(np.eye(int(choices.numel)).reshape(-1, *choices.static_shape), dtype)

    def product(self, x: Value, weights: Value) -> Value:
        return self.g.op(LISTED_EXPERTS, x, weights, self._listed)

    def bias(self, bias: Value) -> Value:
        return self.g.gather(bias, self._listed, 0)


def _matrices(g: Builder, node: Node) -> Value:
    """Its weights as [E, I, O]."""
    weights = node.inputs[2 if node.op is ops.EXPERTS_IN else 3]
    return weights if node.attrs["transposed"] else g.transpose(weights, (0, 2, 1))


def _takes_columns(node: Node) -> bool:
    return node.op is ops.SLICE and node.output.shape[0] == node.inputs[0].shape[0]


def gate_of(last: Node) -> set[Node] | None:
    """The nodes from EXPERTS_IN on that lead to an EXPERTS_OUT, if each row stays by itself there."""
    nodes: set[Node] = set()
    pending = [last.inputs[0]]
    while pending:
        x = pending.pop()
        if x.node in nodes or (x.data is not None and x.rank <= 2 and x.shape[:-1] in ((), (1,))):
            continue
        if x.node is None or x.rank != 2:
            return None
        if x.node.op in ops.ELEMENTWISE or _takes_columns(x.node):
            pending += x.node.inputs
        elif x.node.op is not ops.EXPERTS_IN or x.node.inputs[1] is not last.inputs[1]:
            return None
        nodes.add(x.node)
    return nodes or None


class _Gate:
    """Computes in lanes the values of `gate_of`, for the tokens that `part` takes."""

    def __init__(self, lanes: _ByExpert | _ByChoice, part: Callable[[Value], Value]) -> None:
        self._lanes, self._part = lanes, part
        self._made: dict[Value, Value] = {}

    def of(self, x: Value) -> Value:
        if x not in self._made:
            self._made[x] = x if x.node is None or x.data is not None else self._computed(x.node)
        return self._made[x]

    def _computed(self, node: Node) -> Value:
        g = self._lanes.g
        if node.op is ops.EXPERTS_IN:
            return self._first_product(node, lambda x: x)
        if node.op is not ops.SLICE:
            return g.clone_with(node, *map(self.of, node.inputs))

        def columns(x: Value) -> Value:
            return g.narrow(x, -1, *(node.attrs[name][1] for name in ("begin", "size", "step")))

        first = node.inputs[0].made_by(ops.EXPERTS_IN)  # the weights are cut once, and the result would be on each run
        return self._first_product(first, columns) if first else columns(self.of(node.inputs[0]))

    def _first_product(self, node: Node, columns: Callable[[Value], Value]) -> Value:
        g, (x, _, _, *bias) = self._lanes.g, node.inputs
        if x not in self._made:
            self._made[x] = g.unsqueeze(self._part(x), 0)
        result = self._lanes.product(self._made[x], columns(_matrices(g, node)))
        return g.add(result, g.unsqueeze(self._lanes.bias(columns(bias[0])), 1)) if bias else result


def _summed(lanes: _ByExpert | _ByChoice, last: Node, part: Callable[[Value], Value]) -> Value:
    g, (rows, _, scores, _, *bias) = lanes.g, last.inputs
    scores = g.unsqueeze(g.cast(part(scores), rows.dtype), 0)
    shares = g.reduce(ops.SUM, g.mul(lanes.hits, scores), [2], keep_dims=True)
    products = lanes.product(g.mul(_Gate(lanes, part).of(rows), shares), _matrices(g, last))
    total = g.reduce(ops.SUM, products, [0])
    return g.add(total, g.matmul(g.squeeze(shares, 2), lanes.bias(bias[0]), adjoint_lhs=True)) if bias else total


def in_lanes(g: Builder, last: Node, cut: Cut | None = None) -> Value:
    """The result of an EXPERTS_OUT that has a `gate_of`. With `cut`, only what some of the experts add to it."""
    rows, choices, _, weights = last.inputs[:4]
    (experts, *widths), tokens = weights.static_shape, choices.static_shape[0]
    choices = g.op(CHOICES, choices, experts=experts)
    if cut is None and tokens <= TILE_SIZE and int(choices.numel) <= experts * _MOST_CHOICES_AN_EXPERT:
        return _summed(_ByChoice(g, choices, rows.dtype), last, lambda x: x)
    held = cut(weights).static_shape[0] if cut else experts
    step = max(_MOST_ELEMENTS // (held * max(widths) * TILE_SIZE), 1) * TILE_SIZE

    def summed(first: int) -> Value:
        def part(x: Value) -> Value:
            return g.narrow(x, 0, first, min(step, tokens - first))

        return _summed(_ByExpert(g, part(choices), experts, rows.dtype, cut or (lambda x: x)), last, part)

    return g.concat([summed(first) for first in range(0, tokens, step)], 0)


@rewrites(ops.EXPERTS_OUT)
def fuse_experts(g: Builder, node: Node) -> Value | None:
    """Keep a whole mixture in lanes.

    Before: y = experts_out(gate(experts_in(x, choices, w1)), choices, scores, w2)
    After:  y = sum(each_expert(gate(each_expert(x, w1)) * shares(choices, scores), w2), axis=0)
    """
    return in_lanes(g, node) if node.inputs[0].numel and gate_of(node) else None


@rewrites(ops.EXPERTS_IN, ops.EXPERTS_OUT)
def spread_experts(g: Builder, node: Node) -> Value | None:
    """Take the rows of a product that is left into lanes, or out of them.

    Before: y = experts_in(x, choices, w)
    After:  y = gather(each_expert(x, w), places(choices))
    """
    x, choices, *rest = node.inputs
    if not x.numel or not choices.numel:
        return None
    weights = _matrices(g, node)
    choices = g.op(CHOICES, choices, experts=weights.shape[0])
    lanes = _ByExpert(g, choices, weights.static_shape[0], x.dtype)
    if node.op is ops.EXPERTS_IN:
        return chosen_products(g, lambda rows: lanes.product(rows, weights), x, choices, *rest[1:])
    return summed_products(g, lambda rows: lanes.product(rows, weights), x, choices, *rest)
