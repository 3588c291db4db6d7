"""Operators that combine the elements along axes."""

from __future__ import annotations

from tico.ir import Value, ops
from tico.lowering.lowerer import Lowerer, Sizes
from tico.lowering.program import DeviceTensor
from tico.lowering.registry import lowers
from tico.lowering.specs import TILE

REDUCTIONS = {ops.SUM: "sum", ops.MEAN: "mean", ops.REDUCE_MAX: "max", ops.REDUCE_MIN: "min"}


@lowers(*REDUCTIONS, layout=TILE)
def reduce(tt: Lowerer, x: Value, *, axes: Sizes, keep_dims: bool) -> DeviceTensor:
    function = getattr(tt, REDUCTIONS[tt.node.op])
    if x.rank == 4 and axes == (1, 2):  # an image, which a convolution leaves flattened
        batch, height, width, channels = x.static_shape
        flat = tt.tiles(x, shape=(batch, 1, height * width, channels))
        return function(flat, 2, True, compute_kernel_config=tt.formats.compute)
    return function(x, list(axes), True, compute_kernel_config=tt.formats.compute)
