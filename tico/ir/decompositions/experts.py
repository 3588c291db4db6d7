"""A mixture of experts with no shape that depends on data: every expert multiplies every token.

That is E / K times the arithmetic, but it reads each weight once and in place. Gathering the chosen experts would
copy them for each token.
"""

from collections.abc import Callable
from functools import partial

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.decompositions.registry import decomposition_of
from tico.ir.dtypes import DType
from tico.ir.graph import Value

Product = Callable[[Value], Value]
"""From rows for each expert, [E, T, I], or the same for all, [1, T, I], to their products, [E, T, O]."""


def _places(g: Builder, choices: Value) -> Value:
    """Each choice's row in a tensor [E * T, ...]."""
    tokens = choices.shape[0]
    places = g.add(g.mul(g.cast(choices, DType.INT32), tokens), g.unsqueeze(g.iota(tokens), 1))
    return g.reshape(places, (choices.numel,))


def chosen_products(g: Builder, product: Product, x: Value, choices: Value, *bias: Value) -> Value:
    """EXPERTS_IN, by picking from all products."""
    every = product(g.unsqueeze(x, 0))
    experts, tokens, width = every.shape
    rows = g.gather(g.reshape(every, (experts * tokens, width)), _places(g, choices), 0)
    return g.add(rows, g.gather(bias[0], g.reshape(choices, (choices.numel,)), 0)) if bias else rows


def summed_products(
    g: Builder, product: Product, x: Value, choices: Value, scores: Value, weights: Value, *bias: Value
) -> Value:
    """EXPERTS_OUT. An expert gets zeros for a token that did not choose it, and a sum for one that did so twice."""
    experts, tokens, width = weights.shape[0], choices.shape[0], x.shape[1]
    wide = g.widen(x)
    scores = g.cast(scores, wide.dtype)
    scaled = g.mul(wide, g.reshape(scores, (choices.numel, 1)))
    spread = g.op(ops.SCATTER_ND, g.unsqueeze(_places(g, choices), 1), scaled, shape=(experts * tokens, width))
    total = g.reduce(ops.SUM, product(g.reshape(g.cast(spread, x.dtype), (experts, tokens, width))), [0])
    if not bias:
        return total
    biases = g.mul(g.widen(g.gather(bias[0], choices, 0)), g.unsqueeze(scores, 2))
    return g.add(total, g.cast(g.reduce(ops.SUM, biases, [1]), x.dtype))


def _product(g: Builder, weights: Value, transposed: bool) -> Product:
    return partial(g.matmul, b=weights, adjoint_rhs=not transposed)


@decomposition_of(ops.EXPERTS_IN)
def experts_in(g: Builder, x: Value, choices: Value, weights: Value, *bias: Value, transposed: bool) -> Value:
    return chosen_products(g, _product(g, weights, transposed), x, choices, *bias)


@decomposition_of(ops.EXPERTS_OUT)
def experts_out(
    g: Builder, x: Value, choices: Value, scores: Value, weights: Value, *bias: Value, transposed: bool
) -> Value:
    return summed_products(g, _product(g, weights, transposed), x, choices, scores, weights, *bias)
