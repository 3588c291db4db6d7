"""Matrix products and attention."""

import math
from typing import Any

from tico.export.registry import Converting, aten, converts, require
from tico.ir import DType, Value, ops
from tico.ir.dims import product


def _product(g: Converting, a: Value, b: Value) -> Value:
    """Of operands of rank 2 or more. A weight goes into FULLY_CONNECTED, which takes it transposed."""
    if (
        b.rank == 2
        and b.dtype.is_float
        and (b.data or (b.node and b.node.op is ops.TRANSPOSE and b.node.inputs[0].data))
    ):
        return g.op(ops.FULLY_CONNECTED, a, g.transpose(b, (1, 0)))
    return g.matmul(a, b)


@converts(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(g: Converting, a: Value, b: Value) -> Value:
    return g.reshape(_product(g, g.at_rank(a, max(a.rank, 2)), g.unsqueeze(b, 1) if b.rank == 1 else b), g.result.shape)


@converts(aten.addmm.default)
def addmm(g: Converting, bias: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    result = g.mul(_product(g, a, b), alpha)
    return result if beta == 0 else g.add(result, g.mul(bias, beta))


@converts(aten.linear.default)
def linear(g: Converting, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return g.op(ops.FULLY_CONNECTED, x, weight, *([bias] if bias else []))
    result = g.reshape(g.op(ops.FULLY_CONNECTED, x, g.at_rank(weight, 2)), g.result.shape)
    return g.add(result, bias) if bias else result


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
    rank = max(len(g.result.shape), 4)
    *batch, heads, _, _ = (1,) * (rank - len(g.result.shape)) + g.result.shape

    def at_rank_4(x: Value, count: Any) -> Value:
        return g.reshape(g.broadcast_to(x, (*batch, count, *x.shape[-2:])), (product(batch), count, *x.shape[-2:]))

    q, k, v = (g.at_rank(x, rank) for x in (q, k, v))
    groups = ops.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])[0]
    operands = [at_rank_4(q, heads), at_rank_4(k, groups), at_rank_4(v, groups)]
    if mask is not None:
        mask = g.select(mask, g.constant(0, q.dtype), -math.inf) if mask.dtype is DType.BOOL else g.cast(mask, q.dtype)
        mask = g.at_rank(mask, rank)
        operands.append(mask if rank == 4 else at_rank_4(mask, mask.shape[-3]))
    scale = 1 / math.sqrt(int(q.shape[-1])) if scale is None else scale
    return g.reshape(g.op(ops.ATTENTION, *operands, scale=scale, causal=is_causal), g.result.shape)
