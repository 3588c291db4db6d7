"""Operators that rearrange elements."""

from itertools import accumulate
from typing import Any

from tico.export.registry import Converting, aten, converts
from tico.ir import Dim, Value, ops
from tico.ir.dims import maximum, minimum
from tico.passes.remove_redundant_assertion_nodes import ASSERTIONS


@converts(*ASSERTIONS)
def assertion(g: Converting, *args: Any, **kwargs: Any) -> None:
    return None


@converts(aten.alias.default, aten.clone.default, aten.detach.default, aten.lift_fresh_copy.default)
def same(g: Converting, x: Value, *, memory_format: Any = None) -> Value:
    return x


@converts(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default)
@converts(aten.squeeze.dim, aten.squeeze.dims)
def reshape(g: Converting, x: Value, size: Any) -> Value:
    return g.reshape(x, g.result.shape)


@converts(aten.permute.default)
def permute(g: Converting, x: Value, dims: list[int]) -> Value:
    return g.transpose(x, dims)


@converts(aten.expand.default)
def expand(g: Converting, x: Value, size: list[Dim], *, implicit: bool) -> Value:
    return g.broadcast_to(x, g.result.shape)


@converts(aten.repeat.default)
def repeat(g: Converting, x: Value, repeats: list[Dim]) -> Value:
    return g.op(ops.TILE, g.at_rank(x, len(repeats)), multiples=tuple(repeats))


@converts(aten.cat.default)
def cat(g: Converting, parts: list[Value], dim: int) -> Value:
    # PyTorch skips an empty vector, whatever the rank of the rest.
    return g.concat([g.cast(x, g.result.dtype) for x in parts if x.rank == len(g.result.shape)], dim)


def slice_start(start: Dim | None, size: Dim) -> Dim:
    if start is None:
        return 0
    return maximum(start + size, 0) if start < 0 else minimum(start, size)


@converts(aten.slice.Tensor)
def slice_(g: Converting, x: Value, dim: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    return g.narrow(x, dim, slice_start(start, x.shape[dim]), g.result.shape[dim], int(step))


@converts(aten.select.int)
def select(g: Converting, x: Value, dim: int, index: Dim) -> Value:
    return g.squeeze(g.narrow(x, dim, index + x.shape[dim] if index < 0 else index, 1), dim)


@converts(aten.split_with_sizes.default)
def split(g: Converting, x: Value, sizes: list[Dim], dim: int) -> list[Value]:
    return [g.narrow(x, dim, start, size) for start, size in zip(accumulate([0, *sizes]), sizes)]


@converts(aten.constant_pad_nd.default)
def constant_pad(g: Converting, x: Value, pad: list[Dim], value: float) -> Value:
    pairs = [(0, 0)] * (x.rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    grown = g.pad(x, [(maximum(before, 0), maximum(after, 0)) for before, after in pairs], value)
    return g.slice(grown, [maximum(-before, 0) for before, _ in pairs], g.result.shape)
