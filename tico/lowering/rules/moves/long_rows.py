"""Moving rows that are too long for L1, which the plain rules' calls refuse.

The rows are cut into pieces on a new axis. If their lengths allow only small pieces, another axis goes last instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from tico.ir import Value, ops
from tico.lowering.rules.moves import movement  # noqa: F401 (its rules are tried first)
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import lowers
from tico.program.calls import refuse_unless
from tico.program.calls.movement import rows_fit
from tico.program.specs import TILE_SIZE, Spec
from tico.program.steps import DeviceTensor

T = TypeVar("T")
_LONGEST_PIECE = 1024


def _piece(tt: Lowerer, *lengths: int) -> int:
    """The longest piece that `lengths` are whole numbers of."""
    specs = (Spec(x.static_shape, tt.format(tt.result)) for x in (*tt.node.inputs, tt.result))
    refuse_unless(not all(map(rows_fit, specs)), "the rows are short already")
    common = math.gcd(*lengths)
    return next(size for size in range(_LONGEST_PIECE, 0, -1) if common % size == 0)


def _cut(tt: Lowerer, x: Value, piece: int) -> Value:
    return tt.g.reshape(x, (*x.shape[:-1], x.shape[-1] // piece, piece))


def _better_axis(tt: Lowerer, piece: int) -> int | None:
    """An axis that the node leaves alone, and that makes longer rows than `piece` does."""
    shape, first = tt.result.static_shape, tt.node.inputs[0].static_shape
    axes = [axis for axis, size in enumerate(shape[:-1]) if piece < size == first[axis] < shape[-1]]
    return max(axes, key=shape.__getitem__) if axes and piece < TILE_SIZE else None


def _swapped(items: Sequence[T], axis: int) -> tuple[T, ...]:
    return (*items[:axis], items[-1], *items[axis + 1 : -1], items[axis])


def _turned(tt: Lowerer, x: Value, axis: int) -> Value:
    return tt.g.transpose(x, _swapped(range(x.rank), axis))


@lowers(ops.CONCATENATION)
def concatenation(tt: Lowerer, *parts: Value, axis: int) -> Value:
    piece = _piece(tt, *(x.static_shape[-1] for x in parts))
    if (other := _better_axis(tt, piece)) is None:
        return tt.g.concat([_cut(tt, x, piece) for x in parts], axis)
    joined = tt.g.concat([_turned(tt, x, other) for x in parts], _swapped(range(tt.result.rank), other)[axis])
    return _turned(tt, joined, other)


@lowers(ops.SLICE)
def slice_(tt: Lowerer, x: Value, *, begin: Sizes, size: Sizes, step: Sizes) -> Value:
    piece = _piece(tt, *((x.static_shape[-1], begin[-1], size[-1]) if step[-1] == 1 else (1,)))
    if (other := _better_axis(tt, piece)) is not None:
        ranges = (_swapped(numbers, other) for numbers in (begin, size, step))
        return _turned(tt, tt.g.slice(_turned(tt, x, other), *ranges), other)
    begin, size = (*begin[:-1], begin[-1] // piece, 0), (*size[:-1], size[-1] // piece, piece)
    return tt.g.slice(_cut(tt, x, piece), begin, size, (*step, 1))


@lowers(ops.BROADCAST_TO)
def broadcast_to(tt: Lowerer, x: Value, *, shape: Sizes) -> Value:
    piece = _piece(tt, *shape[-1:])
    cut = _cut(tt, x, piece) if x.shape[-1:] == shape[-1:] else tt.g.unsqueeze(x, -1)
    return tt.g.broadcast_to(cut, (*shape[:-1], shape[-1] // piece, piece))


@lowers(ops.TILE)
def tile(tt: Lowerer, x: Value, *, multiples: Sizes) -> Value:
    return tt.g.op(ops.TILE, _cut(tt, x, _piece(tt, *x.static_shape[-1:])), multiples=(*multiples, 1))


@lowers(ops.TRANSPOSE)
def transpose(tt: Lowerer, x: Value, *, perm: Sizes) -> DeviceTensor:
    """Tiles are moved one at a time."""
    return tt.permute(tt.tiles(x), list(perm))
