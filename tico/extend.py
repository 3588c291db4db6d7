"""Exporting an operator of your own: register a decomposition or a converter for it, before `tico.convert`.

@decomposes(torch.ops.mine.double.default)
def double(x):
    return x + x

@converts(torch.ops.mine.double.default)
def double(g: Builder, x: Value) -> Value:
    return g.op(ops.ADD, x, x)
"""

from tico.export.registry import converts, decomposes, require
from tico.ir import Builder, DType, Value, ops

__all__ = ["Builder", "DType", "Value", "converts", "decomposes", "ops", "require"]
