"""Operators that move elements. Each works in the layout that its operand has, where ttnn allows."""

from __future__ import annotations

import numpy as np

from tico.ir import Builder, DType, Value, ops
from tico.lowering.rules.integers import require_int32
from tico.lowering.rules.pointwise.elementwise import number_for
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import composes, lowers
from tico.program.steps import DeviceTensor

_LONG_AXIS = 2048  # ttnn.gather reads all of a row for each tile of its result, so only a sound's edges are gathered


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
    require_int32(*parts)
    layout = tt.layout_of(next((x for x in parts if tt.held(x)), parts[0]))
    return tt.concat([tt.get(x, layout) for x in parts if x.numel != 0], axis)


@lowers(ops.SLICE)
def slice_(tt: Lowerer, x: Value, *, begin: Sizes, size: Sizes, step: Sizes) -> DeviceTensor:
    ends = [first + (count - 1) * stride + 1 for first, count, stride in zip(begin, size, step)]
    return tt.slice(x, list(begin), ends, list(step))


@lowers(ops.PAD)
def pad(tt: Lowerer, x: Value, *, padding: tuple[Sizes, ...], value: float) -> DeviceTensor:
    in_front = any(before for before, _ in padding)
    return tt.pad(tt.rows(x) if in_front else x, list(padding), number_for(tt, value, x))


@composes(ops.PAD)
def pad_by_joining(g: Builder, x: Value, *, padding: tuple[Sizes, ...], value: float) -> Value:
    for axis, pair in enumerate(padding):
        before, after = (g.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value, x.dtype) for size in pair)
        x = g.concat([before, x, after], axis)
    return x


@composes(ops.MIRROR_PAD)
def mirror_pad(g: Builder, x: Value, *, padding: tuple[Sizes, ...], mode: str) -> Value:
    for axis, (size, pair) in enumerate(zip(x.static_shape, padding)):
        if any(pair) and size > max(_LONG_AXIS, 2 * sum(pair)):
            skipped, (before, after) = int(mode == "REFLECT"), pair
            edges = g.narrow(x, axis, skipped, before), g.narrow(x, axis, size - skipped - after, after)
            head, tail = (g.op(ops.REVERSE_V2, edge, axis=axis) if edge.numel else edge for edge in edges)
            x = g.concat([head, x, tail], axis)
        elif any(pair):
            places = np.pad(np.arange(size), pair, "reflect" if mode == "REFLECT" else "symmetric")
            x = g.gather(x, g.constant(places, DType.INT32), axis)
    return x


@composes(ops.REVERSE_V2)
def reverse(g: Builder, x: Value, *, axis: int) -> Value:
    return g.gather(x, g.constant(list(reversed(range(x.static_shape[axis]))), DType.INT32), axis)


@lowers(ops.BROADCAST_TO)
def broadcast_to(tt: Lowerer, x: Value, *, shape: Sizes) -> DeviceTensor | Value:
    if x.numel == tt.result.numel:
        return x
    return tt.expand(tt.get(x, shape=(1,) * (len(shape) - x.rank) + x.static_shape), list(shape))


@lowers(ops.TILE)
def tile(tt: Lowerer, x: Value, *, multiples: Sizes) -> DeviceTensor | Value:
    if x.numel == tt.result.numel:
        return x
    return tt.repeat(x, list(multiples))
