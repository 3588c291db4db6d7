"""What differs from chip to chip of a mesh. Anything that is not Shards is the same on all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Shards:
    parts: list[Any]
    """One for each chip."""


def on_chip(item: Any, chip: int) -> Any:
    """`item` as that chip has it, inside lists too."""
    if isinstance(item, list):
        return [on_chip(inner, chip) for inner in item]
    return item.parts[chip] if isinstance(item, Shards) else item


def gathered(results: list[Any]) -> Any:
    """Shards from each chip's result, or a list of Shards from each chip's several results."""
    if isinstance(results[0], (list, tuple)):
        return [gathered(list(parts)) for parts in zip(*results)]
    return None if results[0] is None else Shards(results)


def each(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, once for each chip if an argument is Shards or a list that has some."""
    for argument in args:
        for item in argument if isinstance(argument, list) else (argument,):
            if isinstance(item, Shards):
                return gathered([function(*on_chip(list(args), chip)) for chip in range(len(item.parts))])
    return function(*args)
