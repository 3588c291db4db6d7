"""Operators that move elements. Each works in the layout that its operand has, where ttnn allows."""

from __future__ import annotations

from tico.ir import Value, ops
from tico.lowering.lowerer import Lowerer, Sizes
from tico.lowering.program import DeviceTensor
from tico.lowering.registry import lowers


@lowers(ops.RESHAPE, sharded=True)
def reshape(tt: Lowerer, x: Value, *, shape: Sizes) -> Value:
    """No call yet: each reader asks for the shape that it needs."""
    return x


@lowers(ops.TRANSPOSE)
def transpose(tt: Lowerer, x: Value, *, perm: Sizes) -> DeviceTensor | Value:
    order = [axis for axis in perm if x.shape[axis] != 1]
    return x if order == sorted(order) else tt.permute(x, list(perm))


@lowers(ops.CONCATENATION)
def concatenation(tt: Lowerer, *parts: Value, axis: int) -> DeviceTensor:
    layout = tt.layout_of(next((x for x in parts if tt.held(x)), parts[0]))
    return tt.concat([tt.get(x, layout) for x in parts if x.numel != 0], axis)


@lowers(ops.SLICE)
def slice_(tt: Lowerer, x: Value, *, begin: Sizes, size: Sizes, step: Sizes) -> DeviceTensor:
    ends = [first + (count - 1) * stride + 1 for first, count, stride in zip(begin, size, step)]
    return tt.slice(x, list(begin), ends, list(step))


@lowers(ops.PAD)
def pad(tt: Lowerer, x: Value, *, padding: tuple[Sizes, ...], value: float) -> DeviceTensor:
    in_front = any(before for before, _ in padding)
    return tt.pad(tt.rows(x) if in_front else x, list(padding), value)


@lowers(ops.BROADCAST_TO)
def broadcast_to(tt: Lowerer, x: Value, *, shape: Sizes) -> DeviceTensor:
    return tt.expand(tt.get(x, shape=(1,) * (len(shape) - x.rank) + x.static_shape), list(shape))


@lowers(ops.TILE)
def tile(tt: Lowerer, x: Value, *, multiples: Sizes) -> DeviceTensor:
    return tt.repeat(x, list(multiples))
