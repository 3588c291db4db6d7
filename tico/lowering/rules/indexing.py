"""Operators that move elements to places that a tensor names."""

from __future__ import annotations

from tico.ir import Value, ops
from tico.lowering.calls import require
from tico.lowering.lowerer import Lowerer
from tico.lowering.program import DeviceTensor
from tico.lowering.registry import lowers
from tico.lowering.specs import ROW_MAJOR, UINT32


@lowers(ops.GATHER, layout=ROW_MAJOR)
def embedding(tt: Lowerer, table: Value, indices: Value, *, axis: int, batch_dims: int) -> DeviceTensor:
    require(axis == 0 and table.rank == 2, "ttnn.embedding picks only the rows of a matrix")
    shape = indices.shape if indices.rank == 2 else (1, indices.numel)
    rows = tt.rows(indices, shape=shape, dtype=UINT32, bounds=(0, table.static_shape[0] - 1))
    return tt.embedding(rows, table, layout=tt.wish)
