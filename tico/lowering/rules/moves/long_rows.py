"""Moving rows that are too long for L1, which are cut into pieces on a new axis. `movement` refuses them."""

from __future__ import annotations

import math

from tico.ir import Value, ops
from tico.lowering.rules.moves.movement import has_long_rows
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import lowers
from tico.program.calls import refuse_unless

_LONGEST_PIECE = 1024


def _piece(tt: Lowerer, *lengths: int) -> int:
    """The longest piece that the node's rows, and `lengths`, are whole numbers of."""
    refuse_unless(has_long_rows(tt), "the rows are short already")
    common = math.gcd(*lengths)
    return next(size for size in range(_LONGEST_PIECE, 0, -1) if common % size == 0)


def _cut(tt: Lowerer, x: Value, piece: int) -> Value:
    return tt.g.reshape(x, (*x.shape[:-1], x.shape[-1] // piece, piece))


@lowers(ops.CONCATENATION)
def concatenation(tt: Lowerer, *parts: Value, axis: int) -> Value:
    piece = _piece(tt, *(x.static_shape[-1] for x in parts))
    return tt.g.concat([_cut(tt, x, piece) for x in parts], axis)


@lowers(ops.SLICE)
def slice_(tt: Lowerer, x: Value, *, begin: Sizes, size: Sizes, step: Sizes) -> Value:
    piece = _piece(tt, *((x.static_shape[-1], begin[-1], size[-1]) if step[-1] == 1 else (1,)))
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
