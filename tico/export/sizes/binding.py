"""Which count each of torch's unbacked symbols stands for."""

from typing import Any

import torch
from torch import Tensor

from tico.export.sizes.counts import LOWEST, Counting
from tico.export.symbols import Symbols
from tico.ir import Dim, DType, Value, ops
from tico.ir.dims import minimum

_BEYOND_CHECK = "a number is outside the range that the model states with torch._check, or that its use needs"


def range_of(size: torch.SymInt | torch.SymBool, unbacked: Any) -> tuple[int, int | None]:
    reach = size.node.shape_env.var_to_range[unbacked]
    return int(reach.lower) if reach.lower > -(2**31) else LOWEST, int(reach.upper) if reach.upper < 2**31 else None


def _with_offset(x: Value) -> tuple[Value, int]:
    """`x` as another value and a constant, so that `i` and `i + 2` are known to be 2 apart."""
    node = x.made_by(ops.ADD, ops.SUB)
    if node is None or (offset := node.inputs[1].scalar) is None:
        return x, 0
    root, rest = _with_offset(node.inputs[0])
    return root, rest + (offset if node.op is ops.ADD else -offset)


def _most_true(x: Value) -> Dim | None:
    """If `x` counts the true elements of a mask, how many that has. torch does not know this bound."""
    total = x.made_by(ops.SUM)
    cast = total and total.inputs[0].made_by(ops.CAST)
    return cast.output.numel if cast and cast.inputs[0].dtype is DType.BOOL else None


def bind_number(g: Counting, symbols: Symbols, number: Any, x: Value) -> None:
    """`number` is torch's for the one element of `x`. torch may have learnt that it equals other numbers."""
    if isinstance(number, torch.SymFloat):
        symbols.floats[number.node.expr] = g.reshape(x, ())
    if not isinstance(number, torch.SymInt | torch.SymBool):
        return
    expr = number.node.expr
    unbacked = next(iter(expr.free_symbols), None) if isinstance(number, torch.SymBool) else expr
    is_first_reading, g.known["read", x] = ("read", x) not in g.known, True
    if unbacked is None or not symbols.is_new(unbacked):
        if is_first_reading and isinstance(number, torch.SymInt) and symbols.can_express(number):
            g.check(g.equal(g.reshape(x, ()), symbols.dim(number)), _BEYOND_CHECK)
        return
    low, high = range_of(number, unbacked)
    root, offset = _with_offset(x) if x.dtype is DType.INT64 and (low, high) == (LOWEST, None) else (x, 0)
    if ("number", root, low, high) not in g.known:
        value = g.cast(g.reshape(root, ()), DType.INT64 if root.dtype is DType.INT64 else DType.INT32)
        most = _most_true(root)
        reach = (high, low) if most is None else (most if high is None else minimum(most, high), max(low, 0))
        g.known["number", root, low, high] = g.counted(value, *reach, is_read=True)
        if x.dtype is not DType.BOOL and (low, high) != (LOWEST, None):
            g.check(g.equal(g.clamp(value, None if low == LOWEST else low, high), value), _BEYOND_CHECK)
    symbols.bind(unbacked, g.known["number", root, low, high] + offset)


def bind_shape(g: Counting, symbols: Symbols, fake: Tensor, x: Value, operand: Value) -> Value:
    """`x` in the shape that torch has for it. Its new symbols are the counts of `x`, with any tighter bound.

    torch bounds `masked_select` by the size of its first `operand`, which is too low if the mask broadcasts that.
    """
    shape: list[Dim] = []
    for size, dim in zip(fake.shape, x.shape, strict=True):
        if isinstance(size, torch.SymInt) and symbols.is_new(unbacked := size.node.expr):
            high = range_of(size, unbacked)[1]
            if high is not None and high != operand.numel and isinstance(most := g.upper(dim), int) and most > high:
                g.check_at_most(dim, high, _BEYOND_CHECK)
                dim = g.counted(g.constant(dim, DType.INT32), high)
            symbols.bind(unbacked, dim)
        shape.append(symbols.dim(size) if isinstance(size, int) or symbols.can_express(size) else dim)
    return g.reshape(x, shape)
