"""Operators between the chips of a mesh."""

from __future__ import annotations

from tico.ir import Value
from tico.lowering.fused import ALL_REDUCE
from tico.lowering.lowerer import Lowerer
from tico.lowering.program import DeviceTensor
from tico.lowering.registry import lowers
from tico.lowering.specs import TILE


@lowers(ALL_REDUCE, layout=TILE)
def all_reduce(tt: Lowerer, x: Value) -> DeviceTensor:
    return tt.all_reduce(tt.tiles(x, shape=tt.shape_with_rows(x)))
