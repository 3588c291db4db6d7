"""Indexing that Circle lacks."""

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.decompositions.registry import decomposition_of
from tico.ir.dims import product
from tico.ir.dtypes import DType
from tico.ir.graph import Value


@decomposition_of(ops.GATHER_ELEMENTS)
def gather_elements(g: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    """With the axis last and the others flattened, each row gathers from its own row."""
    x, indices = g.move_axis(x, axis, -1), g.move_axis(indices, axis, -1)
    rows = product(x.shape[:-1])
    flat = [g.reshape(value, (rows, value.shape[-1])) for value in (x, indices)]
    return g.move_axis(g.reshape(g.op(ops.GATHER, *flat, axis=1, batch_dims=1), indices.shape), -1, axis)


@decomposition_of(ops.CHECK)
def check(g: Builder, x: Value, holds: Value, *, complaint: str) -> Value:
    """Circle has no assertion, but every runtime refuses to gather beyond the end."""
    return g.gather(g.unsqueeze(x, 0), g.cast(g.op(ops.LOGICAL_NOT, holds), DType.INT32), 0)
