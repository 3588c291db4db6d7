"""Elementwise operators, with PyTorch's type promotion."""

from collections.abc import Callable
from typing import Any

import torch

from tico.export.registry import Converting, aten, converts, require
from tico.ir import DType, Op, Sym, Value, ops


def operand(g: Converting, x: Any, dtype: DType) -> Value:
    """A tensor or a number, in `dtype`."""
    return g.cast(x, dtype) if isinstance(x, Value) else g.constant(x, dtype)


def promoted(*operands: Any) -> DType:
    """PyTorch's `result_type` of two tensors or numbers."""
    samples = [
        torch.empty([1] * min(x.rank, 1), dtype=x.dtype.to_torch())
        if isinstance(x, Value)
        else 1
        if isinstance(x, Sym)
        else x
        for x in operands
    ]
    return DType.from_torch(torch.result_type(*samples))


def _unary(op: Op) -> Callable[..., Value]:
    return lambda g, x: g.op(op, g.cast(x, g.result.dtype))


def _binary(op: Op) -> Callable[..., Value]:
    return lambda g, a, b: g.op(op, operand(g, a, g.result.dtype), operand(g, b, g.result.dtype))


def _comparison(op: Op) -> Callable[..., Value]:
    return lambda g, a, b: g.op(op, operand(g, a, promoted(a, b)), operand(g, b, promoted(a, b)))


for _name, _op in {
    "abs": ops.ABS, "neg": ops.NEG, "exp": ops.EXP, "log": ops.LOG, "sqrt": ops.SQRT, "rsqrt": ops.RSQRT,
    "sin": ops.SIN, "cos": ops.COS, "tanh": ops.TANH, "sigmoid": ops.LOGISTIC, "relu": ops.RELU, "relu6": ops.RELU6,
    "silu": ops.SILU, "erf": ops.ERF, "hardswish": ops.HARD_SWISH, "hardsigmoid": ops.HARD_SIGMOID,
    "logical_not": ops.LOGICAL_NOT,
}.items():  # fmt: skip
    converts(getattr(aten, _name).default)(_unary(_op))

for _name, _op in {
    "eq": ops.EQUAL, "ne": ops.NOT_EQUAL, "lt": ops.LESS, "le": ops.LESS_EQUAL, "gt": ops.GREATER, "ge": ops.GREATER_EQUAL,
}.items():  # fmt: skip
    converts(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(_comparison(_op))

converts(aten.mul.Tensor, aten.mul.Scalar)(_binary(ops.MUL))
converts(aten.div.Tensor, aten.div.Scalar)(_binary(ops.DIV))
converts(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)(_binary(ops.POW))
converts(aten.maximum.default)(_binary(ops.MAXIMUM))
converts(aten.minimum.default)(_binary(ops.MINIMUM))
converts(aten.logical_and.default, aten.bitwise_and.Tensor)(_binary(ops.LOGICAL_AND))
converts(aten.logical_or.default, aten.bitwise_or.Tensor)(_binary(ops.LOGICAL_OR))


def _scaled(g: Converting, x: Any, alpha: Any) -> Value:
    x = operand(g, x, g.result.dtype)
    return x if alpha == 1 else g.mul(x, alpha)


@converts(aten.add.Tensor, aten.add.Scalar)
def add(g: Converting, a: Value, b: Any, alpha: Any) -> Value:
    return g.add(operand(g, a, g.result.dtype), _scaled(g, b, alpha))


@converts(aten.sub.Tensor, aten.sub.Scalar)
def sub(g: Converting, a: Value, b: Any, alpha: Any) -> Value:
    return g.sub(operand(g, a, g.result.dtype), _scaled(g, b, alpha))


@converts(aten.bitwise_not.default)
def bitwise_not(g: Converting, x: Value) -> Value:
    return g.op(ops.LOGICAL_NOT, x) if x.dtype is DType.BOOL else g.sub(-1, x)


@converts(aten.gelu.default)
def gelu(g: Converting, x: Value, *, approximate: str) -> Value:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    return g.op(ops.GELU, x, approximate=approximate == "tanh")


@converts(aten.hardtanh.default, aten.clamp.default, aten.clamp.Tensor)
def clamp(g: Converting, x: Value, low: Any, high: Any) -> Value:
    x = g.cast(x, g.result.dtype)
    named = next((name for name, bounds in ops.ACTIVATIONS.items() if bounds == (low, high)), None)
    if named and x.dtype.is_float:
        return g.activate(x, named)
    return g.clamp(x, *(None if bound is None else operand(g, bound, x.dtype) for bound in (low, high)))


@converts(aten.where.self)
def where(g: Converting, condition: Value, a: Any, b: Any) -> Value:
    return g.select(g.cast(condition, DType.BOOL), operand(g, a, g.result.dtype), operand(g, b, g.result.dtype))


@converts(aten._to_copy.default)
def to_copy(g: Converting, x: Value, *, dtype: DType | None, **placement: Any) -> Value:
    return g.cast(x, dtype or x.dtype)


@converts(aten.copy.default)
def copy(g: Converting, old: Value, new: Any, non_blocking: bool) -> Value:
    return g.broadcast_to(operand(g, new, old.dtype), old.shape)
