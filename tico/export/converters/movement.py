"""Operators that rearrange elements."""

from itertools import accumulate
from typing import Any

from tico.export.converters.promotion import overloads
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Builder, Dim, DType, Value, ops
from tico.ir.dims import maximum, minimum, surely_at_most
from tico.passes.remove_redundant_assertion_nodes import ASSERTIONS

_RANDOM = "it draws random numbers; call .eval() to switch dropout off"


@converts(*ASSERTIONS)
def assertion(g: Converting, *args: Any, **kwargs: Any) -> None:
    return None


@converts(*overloads("alias alias_copy clone contiguous detach detach_ lift_fresh lift_fresh_copy"))
@converts(*overloads("positive resolve_conj resolve_neg"))
def same(g: Converting, x: Value, *, memory_format: Any = None) -> Value:
    return x


@converts(*overloads("dropout feature_dropout alpha_dropout feature_alpha_dropout"))
def dropout(g: Converting, x: Value, p: float, train: bool) -> Value:
    require(not train or p == 0, _RANDOM)
    return x


@converts(aten.native_dropout.default)
def native_dropout(g: Converting, x: Value, p: float, train: bool | None) -> list[Value]:
    return [dropout(g, x, p, train is not False), g.full(x.shape, True, DType.BOOL)]


@converts(*overloads("view view_copy _unsafe_view reshape view_as reshape_as flatten.using_ints unflatten.int"))
@converts(*overloads("unsqueeze squeeze squeeze.dim squeeze.dims ravel"))
def reshape(g: Converting, x: Value, *how: Any) -> Value:
    return g.reshape(x, g.result.shape)


@converts(aten.view.dtype, aten.view_copy.dtype)
def view_dtype(g: Converting, x: Value, dtype: DType) -> Value:
    require(dtype is x.dtype, "it reads the bits of one dtype as another; convert with .to() instead")
    return x


@converts(aten.permute.default, aten.permute_copy.default)
def permute(g: Converting, x: Value, dims: list[int]) -> Value:
    return g.transpose(x, dims)


@converts(aten.transpose.int, aten.t.default)
def transpose(g: Converting, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return g.transpose(x, order)


@converts(*overloads("expand expand_as broadcast_to"))
def expand(g: Converting, x: Value, size: Any, *, implicit: bool = False) -> Value:
    return g.broadcast_to(x, g.result.shape)


@converts(aten.repeat.default)
def repeat(g: Converting, x: Value, repeats: list[Dim]) -> Value:
    x = g.at_rank(x, len(repeats))
    return g.op(ops.TILE, x, multiples=tuple(repeats)) if repeats else x


@converts(aten.flip.default)
def flip(g: Converting, x: Value, dims: list[int]) -> Value:
    for dim in dims:
        if x.rank and x.shape[dim] != 1:
            x = g.op(ops.REVERSE_V2, x, axis=dim % x.rank)
    return x


@converts(aten.roll.default)
def roll(g: Converting, x: Value, shifts: list[Dim], dims: list[int]) -> Value:
    if 0 in x.shape or not x.rank:
        return x
    rolled = x if dims else g.reshape(x, [x.numel])
    for shift, dim in zip(shifts, dims or [0]):
        size = rolled.shape[dim]
        cut = -shift % size
        rolled = g.concat([g.narrow(rolled, dim, cut, size - cut), g.narrow(rolled, dim, 0, cut)], dim)
    return g.reshape(rolled, x.shape)


@converts(aten.cat.default)
def cat(g: Converting, parts: list[Value], dim: int) -> Value:
    # PyTorch skips an empty vector, whatever the rank of the rest.
    return g.concat([g.cast(x, g.result.dtype) for x in parts if x.rank == len(g.result.shape)], dim)


@converts(aten.stack.default)
def stack(g: Converting, parts: list[Value], dim: int) -> Value:
    return cat(g, [g.unsqueeze(x, dim) for x in parts], dim)


def from_start(index: Dim, size: Dim) -> Dim:
    """An index that may count from the end."""
    return index + size * minimum(maximum(-index, 0), 1)


def slice_start(start: Dim | None, size: Dim) -> Dim:
    if start is None:
        return 0
    if surely_at_most(0, start) or surely_at_most(start, -1):
        return maximum(start + size, 0) if start < 0 else minimum(start, size)
    return minimum(maximum(from_start(start, size), 0), size)


@converts(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(g: Converting, x: Value, dim: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    return g.narrow(x, dim, slice_start(start, x.shape[dim]), g.result.shape[dim], int(step))


@converts(aten.narrow.default, aten.narrow_copy.default)
def narrow(g: Converting, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    return g.narrow(x, dim, from_start(start, x.shape[dim]), length)


@converts(aten.select.int, aten.select_copy.int)
def select(g: Converting, x: Value, dim: int, index: Dim) -> Value:
    return g.squeeze(narrow(g, x, dim, index, 1), dim)


@converts(*overloads("split.Tensor split.sizes split_with_sizes_copy chunk"))
def split(g: Converting, x: Value, how: Any, dim: int) -> list[Value]:
    sizes = [result.shape[dim] for result in g.results if result]
    return [g.narrow(x, dim, start, size) for start, size in zip(accumulate([0, *sizes]), sizes)]


@converts(aten.unbind.int, aten.unbind_copy.int)
def unbind(g: Converting, x: Value, dim: int) -> list[Value]:
    return [select(g, x, dim, index) for index in range(len(g.results))]


@converts(aten.constant_pad_nd.default)
def constant_pad(g: Converting, x: Value, pad: list[Dim], value: float) -> Value:
    if 0 in x.shape:
        return g.full(g.result.shape, value, x.dtype)
    pairs = [(0, 0)] * (x.rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    fill = g.constant(value, x.dtype).scalar
    require(fill is not None, "its value cannot be a dynamic size")
    grown = g.pad(x, [(maximum(before, 0), maximum(after, 0)) for before, after in pairs], fill)
    return g.slice(grown, [maximum(-before, 0) for before, _ in pairs], g.result.shape)


def matrices_flat(g: Builder, x: Value, dim1: int, dim2: int) -> tuple[Value, list[int]]:
    """`x` with two axes moved to the end and made one, and the order that the axes were put in."""
    pair = [dim1 % x.rank, dim2 % x.rank]
    order = [*(axis for axis in range(x.rank) if axis not in pair), *pair]
    x = g.transpose(x, order)
    return g.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1])), order


def diagonal_places(g: Builder, count: Dim, offset: int, columns: Dim) -> Value:
    """Where a diagonal lies in a flattened matrix."""
    return g.add(g.mul(g.iota(count), columns + 1), offset if offset >= 0 else -offset * columns)


@converts(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(g: Converting, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    places = diagonal_places(g, g.result.shape[-1], offset, x.shape[dim2])
    return g.gather(matrices_flat(g, x, dim1, dim2)[0], places, -1)


@converts(aten.unfold.default, aten.unfold_copy.default)
def unfold(g: Converting, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return g.narrow(g.at_rank(x, 1), 0, 0, size)
    axis = dim % x.rank
    places = g.add(g.unsqueeze(g.mul(g.iota(g.result.shape[axis]), step), 1), g.iota(size))
    return g.move_axis(g.gather(x, places, axis), axis + 1, -1)
