"""Norms and attention. Half floats are computed in float32, as PyTorch does."""

import math

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.decompositions.registry import decomposition_of
from tico.ir.graph import Value


def _scaled_to_unit_square(g: Builder, x: Value, vectors: tuple[Value, ...], epsilon: float) -> Value:
    mean_square = g.reduce(ops.MEAN, g.mul(x, x), [-1], keep_dims=True)
    result = g.mul(x, g.op(ops.RSQRT, g.add(mean_square, epsilon)))
    for op, vector in zip((ops.MUL, ops.ADD), vectors):
        result = g.op(op, result, g.widen(vector))
    return result


@decomposition_of(ops.LAYER_NORM)
def layer_norm(g: Builder, x: Value, *weight_and_bias: Value, epsilon: float) -> Value:
    wide = g.widen(x)
    centred = g.sub(wide, g.reduce(ops.MEAN, wide, [-1], keep_dims=True))
    return g.cast(_scaled_to_unit_square(g, centred, weight_and_bias, epsilon), x.dtype)


@decomposition_of(ops.RMS_NORM)
def rms_norm(g: Builder, x: Value, *weight: Value, epsilon: float) -> Value:
    return g.cast(_scaled_to_unit_square(g, g.widen(x), weight, epsilon), x.dtype)


@decomposition_of(ops.ATTENTION)
def attention(g: Builder, q: Value, k: Value, v: Value, *mask: Value, scale: float, causal: bool) -> Value:
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    # The query heads that share a key head become more rows, so keys and values are never repeated.
    grouped = (batch, groups, heads // groups * queries)
    scores = g.matmul(g.reshape(g.mul(g.widen(q), scale), (*grouped, width)), g.widen(k), adjoint_rhs=True)
    scores = g.reshape(scores, (batch, heads, queries, keys))
    if causal:
        scores = g.select(g.less(g.unsqueeze(g.iota(queries), 1), g.iota(keys)), -math.inf, scores)
    if mask:
        scores = g.add(scores, g.widen(mask[0]))
    weights = g.reshape(g.op(ops.SOFTMAX, scores), (*grouped, keys))
    result = g.reshape(g.matmul(weights, g.widen(v)), (batch, heads, queries, v.shape[3]))
    if mask:
        sees = g.reduce(ops.REDUCE_ANY, g.binary(ops.NOT_EQUAL, g.widen(mask[0]), -math.inf), [-1], keep_dims=True)
        result = g.select(sees, result, 0)
    return g.cast(result, q.dtype)
