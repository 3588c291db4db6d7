"""Norms and softmax, which work on each row alone."""

from __future__ import annotations

from tico.ir import Builder, Op, Value, ops
from tico.lowering.fusion.residual import RESIDUAL_NORM
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.specs import TILE
from tico.program.steps import DeviceTensor

NORMS = {ops.LAYER_NORM: "ttnn.layer_norm", ops.RMS_NORM: "ttnn.rms_norm"}


@lowers(*NORMS, layout=TILE)
def plain_norm(tt: Lowerer, x: Value, *vectors: Value, epsilon: float) -> DeviceTensor:
    return residual_norm(tt, x, None, *vectors, norm=tt.node.op, epsilon=epsilon)


@lowers(RESIDUAL_NORM, layout=TILE)
def residual_norm(
    tt: Lowerer, x: Value, residual: Value | None, *vectors: Value, norm: Op, epsilon: float
) -> DeviceTensor:
    shape = tt.shape_with_rows(x)
    return tt.call(
        NORMS[norm],
        tt.tiles(x, shape=shape),
        epsilon=epsilon,
        **{name: tt.tiles(vector, shape=(1, shape[-1])) for name, vector in zip(("weight", "bias"), vectors)},
        residual_input_tensor=residual and tt.tiles(residual, shape=shape),
        compute_kernel_config=tt.formats.compute,
    )


@composes(RESIDUAL_NORM)
def add_then_norm(g: Builder, x: Value, residual: Value, *vectors: Value, norm: Op, epsilon: float) -> Value:
    return g.op(norm, g.add(x, residual), *vectors, epsilon=epsilon)


@lowers(ops.SOFTMAX, layout=TILE)
def softmax(tt: Lowerer, x: Value, *, beta: float) -> DeviceTensor:
    scaled = x if beta == 1 else tt.g.mul(x, beta)
    rows = tt.tiles(scaled, shape=tt.shape_with_rows(scaled))
    return tt.softmax(rows, dim=-1, numeric_stable=True, compute_kernel_config=tt.formats.compute)


@composes(ops.SOFTMAX)
def softmax_from_sums(g: Builder, x: Value, *, beta: float) -> Value:
    """For float32, which elementwise calls and reductions keep whole."""
    powers = g.op(ops.EXP, _below_the_largest(g, x if beta == 1 else g.mul(x, beta)))
    return g.div(powers, g.reduce(ops.SUM, powers, [-1], keep_dims=True))


def _below_the_largest(g: Builder, x: Value) -> Value:
    return g.sub(x, g.reduce(ops.REDUCE_MAX, x, [-1], keep_dims=True))


@composes(ops.LOG_SOFTMAX)
def log_softmax(g: Builder, x: Value) -> Value:
    """Not the logarithm of a softmax, which is -inf wherever that underflows."""
    shifted = _below_the_largest(g, x)
    total = g.reduce(ops.SUM, g.op(ops.EXP, shifted), [-1], keep_dims=True)
    return g.sub(shifted, g.op(ops.LOG, total))
