"""PyTorch's type promotion, and what else the converters of several families share."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from tico.export.registry import aten
from tico.ir import Builder, DType, Op, Sym, Value, ops
from tico.ir.data import literal

_ON_BOOLEANS = {
    ops.ADD: ops.LOGICAL_OR,
    ops.MAXIMUM: ops.LOGICAL_OR,
    ops.MUL: ops.LOGICAL_AND,
    ops.MINIMUM: ops.LOGICAL_AND,
}


def overloads(names: str, also: str = "") -> list[Any]:
    """ATen operators from their names, as in "add.Tensor neg". Without an overload's name, the default one.

    `also` is a second overload of each. A name that ends in "?" is left out where this torch lacks it.
    """
    parts = [name.rstrip("?").partition(".") for name in names.split() if name[-1] != "?" or hasattr(aten, name[:-1])]
    chosen = [(packet, one) for packet, _, overload in parts for one in (overload or "default", *also.split())]
    return [getattr(getattr(aten, packet), overload) for packet, overload in chosen]


def operand(g: Builder, x: Any, dtype: DType) -> Value:
    """A tensor or a number, in `dtype`."""
    return g.cast(x, dtype) if isinstance(x, Value) else g.constant(x, dtype)


def as_numbers(g: Builder, x: Value) -> Value:
    """Booleans as integers, since Circle has no arithmetic on them."""
    return g.cast(x, DType.INT32) if x.dtype is DType.BOOL else x


def with_axis(g: Builder, x: Value) -> Value:
    """PyTorch lets a tensor of rank 0 stand for a vector of one element."""
    return g.at_rank(x, max(x.rank, 1))


@lru_cache
def _empty(dtype: DType, rank: int) -> torch.Tensor:
    return torch.empty([1] * rank, dtype=dtype.to_torch())


def _stand_in(x: Any) -> Any:
    if isinstance(x, Value):
        return _empty(x.dtype, min(x.rank, 1))
    return 1 if isinstance(x, Sym) else x


def promoted(a: Any, b: Any) -> DType:
    """PyTorch's `result_type` of two tensors or numbers."""
    return DType.from_torch(torch.result_type(_stand_in(a), _stand_in(b)))


def _fits(x: Any, dtype: DType) -> bool:
    if isinstance(x, Value):
        return x.dtype is dtype or x.rank > 0
    return not isinstance(x, Sym) and literal(x, dtype).array().item() == x


def working_dtype(result: DType, *operands: Any) -> DType:
    """The dtype to compute in: float32 where a scalar operand would be rounded by the result's half float."""
    return DType.FLOAT32 if result.is_half and not all(_fits(x, result) for x in operands) else result


def combine(g: Builder, op: Op, a: Value, b: Value) -> Value:
    """A binary operator that keeps the dtype, on booleans too."""
    if a.dtype is DType.BOOL and op in _ON_BOOLEANS:
        return g.op(_ON_BOOLEANS[op], a, b)
    return g.cast(g.op(op, as_numbers(g, a), as_numbers(g, b)), a.dtype)


def in_float32(g: Builder) -> Builder:
    """Mark the rest of this call's arithmetic as too delicate for bfloat16, in which a device would otherwise do it."""
    g.source = replace(g.source, needs_float32=True)
    return g


def is_nan(g: Builder, x: Value) -> Value:
    return g.op(ops.NOT_EQUAL, x, x) if x.dtype.is_float else g.full(x.shape, False, DType.BOOL)


def applying(op: Op) -> Callable[..., Value]:
    """An operator as a function of a Builder and operands."""
    return lambda g, *operands: combine(g, op, *operands) if len(operands) == 2 else g.op(op, *operands)
