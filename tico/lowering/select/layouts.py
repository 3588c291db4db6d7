"""Which layout each value should be made in, and the cheapest way from one form of a tensor to another."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tico.ir import Node, Value
from tico.lowering.select.registry import RULES
from tico.program.calls import FUNCTIONS
from tico.program.calls.movement import reshape_fits
from tico.program.specs import BFLOAT16, DRAM, ROW_MAJOR, TILE, Layout, Spec


def note_preferred_layouts(nodes: Sequence[Node], preferred: dict[Value, Layout]) -> None:
    """Enter the layout that most readers of each result want. A reader that takes either passes on its readers' choice.

    A rule that can make both layouts at one price makes this one, so a change is needed only where readers disagree.
    """
    for node in reversed(nodes):
        for value in node.outputs:
            votes = Counter(filter(None, (_preference(reader, preferred) for reader in value.uses)))
            if votes:
                preferred[value] = votes.most_common(1)[0][0]


def _preference(reader: Node, preferred: dict[Value, Layout]) -> Layout | None:
    rules = RULES.get(reader.op)
    return (rules[0].layout or preferred.get(reader.output)) if rules else None


def is_mostly_padding(shape: tuple[int, ...]) -> bool:
    """Whether tiles would make a tensor of this shape several times its size, and that is enough to matter."""
    tiled = math.prod(Spec(shape, BFLOAT16, TILE).padded_shape)
    return tiled > max(4 * math.prod(shape), 1 << 18)


class Move(NamedTuple):
    """`function(tensor, argument)`, and whether it is free."""

    function: str
    argument: Any
    is_view: bool


def route(have: Spec, want: Spec) -> list[Move]:
    """The calls that turn one form into another. `want.memory` is DRAM, or else any memory will do."""
    moves: list[Move] = []

    def move(function: str, **change: Any) -> None:
        nonlocal have
        ((field, argument),) = change.items()
        if getattr(have, field) != argument:
            is_view = field == "shape" and FUNCTIONS[function].is_view((have, argument), {})
            moves.append(Move(function, argument, is_view))
            have = replace(have, **change)

    def reshape() -> None:
        nonlocal have
        is_one_row = count == max(old, new)
        if is_long and min(old, new) == 1 and (have.layout is ROW_MAJOR or is_one_row) and have.shape[-1] != new:
            # To or from rows of one element, so this is a transpose, which takes rows of any length.
            rows = count // max(old, new)
            move("ttnn.reshape", shape=(rows, new, old))
            moves.append(Move("ttnn.permute", [0, 2, 1], False))
            have = replace(have, shape=(rows, old, new))
        move("ttnn.reshape", shape=want.shape)

    count, old, new = math.prod(have.shape), (1, *have.shape)[-1], (1, *want.shape)[-1]
    is_long = old != new and not reshape_fits(replace(have, layout=ROW_MAJOR), want.shape)
    if want.memory is DRAM or replace(have, memory=want.memory) != want:
        move("ttnn.to_memory_config", memory=DRAM)
    if is_long and min(old, new) > 1:
        if have.layout is ROW_MAJOR:
            move("ttnn.reshape", shape=(count // old, old))
        move("ttnn.to_layout", layout=TILE)
        move("ttnn.reshape", shape=want.shape if want.layout is TILE else (count // new, new))
    # A reshape goes on the row-major side of a layout change, where it is a view more often.
    if have.layout is ROW_MAJOR:
        reshape()
    if have.dtype is not want.dtype:
        move("ttnn.to_layout", layout=TILE)
        move("ttnn.typecast", dtype=want.dtype)
    move("ttnn.to_layout", layout=want.layout)
    reshape()
    return moves


def launches(have: Spec, want: Spec) -> int:
    return sum(not move.is_view for move in route(have, want))
