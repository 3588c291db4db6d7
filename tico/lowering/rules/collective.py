"""Operators between the chips of a mesh, and those that only a mesh needs."""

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


@fused()
def CHIPS_OWN(constant: Value) -> Type:
    """Its operand, whose numbers differ from chip to chip."""
    return constant.type


@fused(indices=lambda node: (node.inputs[0], (node.attrs["size"],)))
def IN_RANGE(indices: Value, *, size: int) -> Type:
    """Its operand, which indexes a table that no chip has all of."""
    return indices.type


@lowers(CHIPS_OWN, sharded=True)
def chips_own(tt: Lowerer, constant: Value) -> DeviceTensor:
    return tt.get(constant, tt.preferred_layout, dtype=tt.format(tt.result))


@lowers(IN_RANGE, sharded=True)
def in_range(tt: Lowerer, indices: Value, *, size: int) -> Value:
    return indices


@lowers(ALL_REDUCE, layout=TILE)
def all_reduce(tt: Lowerer, x: Value) -> DeviceTensor:
    return tt.all_reduce(tt.tiles(x, shape=tt.shape_with_rows(x)))
