"""Matrix products."""

from __future__ import annotations

import math

from tico.ir import Builder, Value, ops
from tico.lowering.fusion.activation import ACTIVATED
from tico.lowering.rules.activation import fused_activation, separate_activation
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.specs import CORE_GRID, TILE
from tico.program.steps import DeviceTensor

LINEARS = (ops.FULLY_CONNECTED, ACTIVATED[ops.FULLY_CONNECTED])
_MOST_PRODUCTS = 1 << 24


@lowers(*LINEARS, layout=TILE)
def linear(tt: Lowerer, x: Value, weight: Value, bias: Value | None = None, *, activation: str) -> DeviceTensor:
    if weight.data is None:
        matrix = tt.tiles(weight)
    else:
        dtype = tt.format(weight) if tt.is_wide else tt.formats.of_weight(tt.node)
        matrix = tt.tiles(tt.g.transpose(weight, (1, 0)), dtype=dtype)
    return tt.linear(
        tt.tiles(x, shape=tt.shape_with_rows(x)),
        matrix,
        bias=bias and tt.tiles(bias, shape=(1, bias.numel)),
        transpose_b=weight.data is None or None,
        activation=fused_activation(activation, tt.formats.takes_table(tt.node)),
        # Without a grid the activation is a launch of its own.
        core_grid=None if activation == "NONE" else CORE_GRID,
        compute_kernel_config=tt.formats.compute_of_layer(tt.node, matrix.dtype),
    )


lowers(*LINEARS)(separate_activation)


@lowers(ops.BATCH_MATMUL, layout=TILE)
def matmul(tt: Lowerer, a: Value, b: Value, *, adjoint_lhs: bool, adjoint_rhs: bool) -> DeviceTensor | Value:
    refuse_unless(a.dtype.is_float, "ttnn.matmul takes no integers")
    g, batch = tt.g, tt.result.static_shape[:-2]
    is_one_matrix = math.prod(b.static_shape[:-2]) == 1
    if is_one_matrix and not adjoint_lhs and (b.data is not None or adjoint_rhs):
        matrix = g.reshape(b, b.shape[-2:])
        return g.op(ops.FULLY_CONNECTED, a, matrix if adjoint_rhs else g.transpose(matrix, (1, 0)))

    def operand(x: Value, adjoint: bool, batch: tuple[int, ...]) -> tuple[DeviceTensor, bool | None]:
        """ttnn broadcasts only a second operand that is a single matrix."""
        if adjoint and x.data is not None:
            x, adjoint = g.move_axis(x, -1, -2), False
        if math.prod(x.static_shape[:-2]) != math.prod(batch):
            x = g.broadcast_to(x, (*batch, *x.shape[-2:]))
        outer = batch if len(batch) <= 2 else (math.prod(batch),)
        return tt.tiles(x, shape=(*outer, *x.shape[-2:])), adjoint or None

    left, transpose_a = operand(a, adjoint_lhs, batch)
    right, transpose_b = operand(b, adjoint_rhs, () if is_one_matrix else batch)
    config = tt.formats.compute_of_layer(tt.node)
    return tt.matmul(left, right, transpose_a=transpose_a, transpose_b=transpose_b, compute_kernel_config=config)


@composes(ops.BATCH_MATMUL)
def sum_of_products(g: Builder, a: Value, b: Value, *, adjoint_lhs: bool, adjoint_rhs: bool) -> Value:
    """For integers, which the matrix engine would round."""
    rows = g.unsqueeze(g.move_axis(a, -1, -2) if adjoint_lhs else a, -1)
    columns = g.unsqueeze(g.move_axis(b, -1, -2) if adjoint_rhs else b, -3)
    products = g.mul(rows, columns)
    refuse_unless(math.prod(products.static_shape) <= _MOST_PRODUCTS, "the products would take too much memory")
    return g.reduce(ops.SUM, products, [-2])
