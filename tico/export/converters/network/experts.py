"""The products of a mixture of experts, and torch's grouped product."""

from typing import Any

from tico.export.registry import Converting, aten, converts, require
from tico.ir import DType, Value, ops
from tico.passes.core.experts_ops import EXPERTS_IN, EXPERTS_OUT


@converts(EXPERTS_IN)
def _in(g: Converting, x: Value, choices: Value, weights: Value, bias: Value | None, transposed: bool) -> Value:
    biases = [g.cast(bias, x.dtype)] if bias else []
    return g.op(ops.EXPERTS_IN, x, choices, weights, *biases, transposed=transposed)


@converts(EXPERTS_OUT)
def _out(
    g: Converting, x: Value, choices: Value, scores: Value, weights: Value, bias: Value | None, transposed: bool
) -> Value:
    biases = [g.cast(bias, x.dtype)] if bias else []
    return g.op(ops.EXPERTS_OUT, x, choices, scores, weights, *biases, transposed=transposed)


@converts(aten._grouped_mm.default)
def grouped_mm(g: Converting, x: Value, weights: Value, offs: Value | None, bias: Value | None, dtype: Any) -> Value:
    """`offs` has the end of each expert's rows. PyTorch leaves the rows after the last end undefined."""
    require(bias is None and g.result.dtype is x.dtype, "a grouped product takes no bias and no other dtype")
    if offs is None:
        return g.matmul(x, weights)
    require(x.rank == 2 and weights.rank == 3, "only groups of rows are supported, each with its own matrix")
    has_ended = g.binary(ops.LESS_EQUAL, g.cast(offs, DType.INT32), g.unsqueeze(g.iota(x.shape[0]), 1))
    choices = g.reduce(ops.SUM, g.cast(has_ended, DType.INT32), [1], keep_dims=True)
    swap = weights.made_by(ops.TRANSPOSE)
    stored = swap.inputs[0] if swap and swap.attrs["perm"] == (0, 2, 1) else weights
    return g.op(ops.EXPERTS_IN, x, g.clamp(choices, None, weights.shape[0] - 1), stored, transposed=stored is weights)
