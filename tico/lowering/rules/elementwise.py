"""Elementwise operators. `tt.alike` keeps their operands flattened and sharded where they are."""

from __future__ import annotations

from typing import Any

from tico.ir import Builder, DType, Value, ops
from tico.lowering.calls import require
from tico.lowering.lowerer import Lowerer
from tico.lowering.program import DeviceTensor
from tico.lowering.registry import composes, lowers
from tico.lowering.specs import INT32, TILE, Symbol, unary

UNARY = {
    ops.ABS: "abs",
    ops.NEG: "neg",
    ops.SQUARE: "square",
    ops.EXP: "exp",
    ops.LOG: "log",
    ops.SQRT: "sqrt",
    ops.RSQRT: "rsqrt",
    ops.SIN: "sin",
    ops.COS: "cos",
    ops.TANH: "tanh",
    ops.LOGISTIC: "sigmoid",
    ops.RELU: "relu",
    ops.RELU6: "relu6",
    ops.SILU: "silu",
    ops.HARD_SWISH: "hardswish",
    ops.HARD_SIGMOID: "hardsigmoid",
    ops.ERF: "erf",
    ops.LOGICAL_NOT: "logical_not",
}

# The function, and the one that gives the same with the operands swapped.
BINARY = {
    ops.ADD: ("add", "add"),
    ops.SUB: ("subtract", "rsub"),
    ops.MUL: ("multiply", "multiply"),
    ops.DIV: ("divide", None),
    ops.POW: ("pow", None),
    ops.MAXIMUM: ("maximum", "maximum"),
    ops.MINIMUM: ("minimum", "minimum"),
    ops.EQUAL: ("eq", "eq"),
    ops.NOT_EQUAL: ("ne", "ne"),
    ops.LESS: ("lt", "gt"),
    ops.LESS_EQUAL: ("le", "ge"),
    ops.GREATER: ("gt", "lt"),
    ops.GREATER_EQUAL: ("ge", "le"),
    ops.LOGICAL_AND: ("logical_and", "logical_and"),
    ops.LOGICAL_OR: ("logical_or", "logical_or"),
}

ACTIVATIONS = {"RELU": unary("RELU"), "RELU6": unary("RELU6"), "RELU_N1_TO_1": unary("HARDTANH", -1.0, 1.0)}


@lowers(*UNARY, layout=TILE, sharded=True)
def unary_function(tt: Lowerer, x: Value) -> DeviceTensor:
    return getattr(tt, UNARY[tt.node.op])(*tt.alike(x))


@lowers(ops.GELU, layout=TILE, sharded=True)
def gelu(tt: Lowerer, x: Value, *, approximate: bool) -> DeviceTensor:
    return tt.gelu(*tt.alike(x), variant=Symbol(f"ttnn.GeluVariant.{'Tanh' if approximate else 'Accurate'}"))


@composes(ops.RELU_N1_TO_1)
def clamp_to_one(g: Builder, x: Value) -> Value:
    return g.clamp(x, -1, 1)


@lowers(*BINARY, layout=TILE, sharded=True)
def binary_function(tt: Lowerer, a: Value, b: Value, *, activation: str = "NONE") -> DeviceTensor:
    name, swapped = BINARY[tt.node.op]
    if a.scalar is not None and swapped:
        name, a, b = swapped, b, a
    options: dict[str, Any] = {} if activation == "NONE" else {"activations": [ACTIVATIONS[activation]]}
    if b.scalar is None:
        return getattr(tt, name)(*tt.alike(a, b), **options)
    number = int(b.scalar) if b.dtype.is_integer else float(b.scalar)
    return getattr(tt, name)(*tt.alike(a), number, **options)


@lowers(ops.SELECT_V2, layout=TILE)
def select(tt: Lowerer, condition: Value, a: Value, b: Value) -> DeviceTensor:
    return tt.where(*tt.alike(condition, a, b, dtype=tt.format(a)))


@lowers(ops.CAST, layout=TILE)
def cast(tt: Lowerer, x: Value, *, dtype: DType) -> DeviceTensor:
    (tensor,) = tt.alike(x)
    if dtype is DType.BOOL:
        return tt.nez(tensor)
    require(tt.format(tt.result) is not INT32 or dtype.itemsize >= 4, "ttnn has no narrow integers")
    return tt.tiles(tensor, dtype=tt.format(tt.result))
