"""The registry of what each ttnn function means."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

EMULATIONS: dict[str, Callable[..., Any]] = {}


def emulates(name: str) -> Callable[[F], F]:
    """Register the meaning of the ttnn function with the dotted `name`.

    The function has the declaration's signature, with float32 tensors for every float format and int64 tensors for
    every integer one. It must not change them. Its result needs the declared shape, and is rounded for it. It raises
    `Fault` where the device would give garbage.
    """

    def register(function: F) -> F:
        EMULATIONS[name] = function
        return function

    return register


class Fault(Exception):
    """A Program did something whose result on a chip would be undefined."""
