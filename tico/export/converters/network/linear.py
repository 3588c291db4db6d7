"""Matrix products and attention."""

import math
from typing import Any

from tico.export.converters.promotion import overloads
from tico.export.registry import Converting, aten, converts, require
from tico.ir import DType, Value, ops
from tico.ir.dims import product


def _is_weight(x: Value) -> bool:
    transposed = x.made_by(ops.TRANSPOSE)
    return x.rank == 2 and x.dtype.is_float and (transposed.inputs[0] if transposed else x).data is not None


def _product(g: Converting, a: Value, b: Value) -> Value:
    """As `torch.matmul`, but a vector keeps an axis of 1. A weight goes, transposed, into FULLY_CONNECTED."""
    a, b = g.at_rank(a, max(a.rank, 2)), g.unsqueeze(b, 1) if b.rank == 1 else b
    result = g.op(ops.FULLY_CONNECTED, a, g.transpose(b, (1, 0))) if _is_weight(b) else g.matmul(a, b)
    return g.full(result.shape, 0, result.dtype) if a.shape[-1] == 0 else result


@converts(*overloads("mm bmm matmul mv dot vdot"))
def matmul(g: Converting, a: Value, b: Value) -> Value:
    return g.reshape(_product(g, a, b), g.result.shape)


@converts(*overloads("addmm addmv baddbmm"))
def addmm(g: Converting, bias: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    result = g.mul(matmul(g, a, b), alpha)
    return result if beta == 0 else g.add(result, g.mul(bias, beta))


@converts(aten.addbmm.default)
def addbmm(g: Converting, bias: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    """The sum over the batch is one product with a longer inner axis."""
    (batch, rows, inner), columns = a.shape, b.shape[2]
    a, b = g.reshape(g.move_axis(a, 0, 1), (rows, batch * inner)), g.reshape(b, (batch * inner, columns))
    return addmm(g, bias, a, b, beta=beta, alpha=alpha)


@converts(aten.linear.default)
def linear(g: Converting, x: Value, weight: Value, bias: Value | None) -> Value:
    plain = x.dtype.is_float and weight.rank == 2 and x.shape[-1] != 0
    if plain and (bias is None or bias.type == (weight.shape[:1], x.dtype)):
        return g.op(ops.FULLY_CONNECTED, x, weight, *([bias] if bias else []))
    result = matmul(g, x, g.transpose(weight, range(weight.rank)[::-1]))
    return g.add(result, g.cast(bias, result.dtype)) if bias else result


@converts(aten.bilinear.default)
def bilinear(g: Converting, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    outputs, first, second = weight.shape
    rows = _product(g, b, g.transpose(g.reshape(weight, (outputs * first, second)), (1, 0)))
    rows = g.reshape(rows, (*g.result.shape, first))
    result = g.reduce(ops.SUM, g.mul(rows, g.unsqueeze(a, -2)), [-1])
    return g.add(result, bias) if bias else result


def _added_mask(g: Converting, mask: Value, q: Value, k: Value, causal: bool) -> Value:
    """What a mask adds to the scores."""
    mask = g.select(mask, g.constant(0, q.dtype), -math.inf) if mask.dtype is DType.BOOL else g.cast(mask, q.dtype)
    if not causal:
        return mask
    return g.select(g.less(g.unsqueeze(g.iota(q.shape[-2]), 1), g.iota(k.shape[-2])), -math.inf, mask)


@converts(aten.scaled_dot_product_attention.default)
def attention(
    g: Converting,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    require(dropout_p == 0, "attention dropout draws random numbers; pass dropout_p=0 for inference")
    if any(0 in x.shape for x in (k, v)) and q.shape[-1] != 0:
        return g.full(g.result.shape, 0, q.dtype)
    require(q.shape[-1] != 0, "its queries are empty vectors")
    if mask is not None and mask.dtype is DType.FLOAT32:  # as a half float, its lowest number would become -inf
        q, k, v = (g.widen(x) for x in (q, k, v))
    rank = max(len(g.result.shape), 4)
    *batch, heads, _, _ = (1,) * (rank - len(g.result.shape)) + g.result.shape

    def at_rank_4(x: Value, count: Any) -> Value:
        return g.reshape(g.broadcast_to(x, (*batch, count, *x.shape[-2:])), (product(batch), count, *x.shape[-2:]))

    q, k, v = (g.at_rank(x, rank) for x in (q, k, v))
    groups = ops.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])[0]
    operands = [at_rank_4(q, heads), at_rank_4(k, groups), at_rank_4(v, groups)]
    if mask is not None:
        mask = g.at_rank(_added_mask(g, mask, q, k, is_causal), rank)
        operands.append(mask if rank == 4 else at_rank_4(mask, mask.shape[-3]))
    scale = 1 / math.sqrt(int(q.shape[-1])) if scale is None else scale
    result = g.op(ops.ATTENTION, *operands, scale=scale, causal=is_causal and mask is None)
    return g.cast(g.reshape(result, g.result.shape), g.result.dtype)
