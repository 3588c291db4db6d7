"""Operators between the chips of a mesh."""

from __future__ import annotations

from tico.ir import Type, Value
from tico.ir.ops.declare import fused
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import lowers
from tico.program.specs import TILE
from tico.program.steps import DeviceTensor


@fused()
def ALL_REDUCE(x: Value) -> Type:
    """The sum of `x` over the chips of a mesh."""
    return x.type


@lowers(ALL_REDUCE, layout=TILE)
def all_reduce(tt: Lowerer, x: Value) -> DeviceTensor:
    return tt.all_reduce(tt.tiles(x, shape=tt.shape_with_rows(x)))
