"""The steps that run other Programs. Only a condition comes to the host; the tensors are handed on as they lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tico.devices.ttnn.execution.binding import Action, Slots
from tico.program.per_chip import on_chip
from tico.program.steps import Branch, HostTensor, Loop

Run = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Runs a nested Program on its inputs from the host and its arguments on the device."""


def _holds(flag: Any) -> bool:
    """The chips of a mesh agree, since a condition that reads a split tensor is refused."""
    return bool(on_chip(flag, 0))


def _store(slots: Slots, targets: Sequence[int], results: Sequence[Any]) -> None:
    for target, result in zip(targets, results):
        slots[target] = result


def branch_action(step: Branch, slot: Any, sides: Sequence[Run], blind: bool) -> Action:
    """Without numbers both sides run, so that ttnn checks every call."""
    on_host = [slot[x] for x in step.arguments if isinstance(x, HostTensor)]
    on_device = [slot[x] for x in step.arguments if not isinstance(x, HostTensor)]
    predicate, targets = slot[step.predicate], [slot[x] for x in step.results]

    def run(slots: Slots) -> None:
        for side in sides if blind else [sides[not _holds(slots[predicate])]]:
            _store(slots, targets, side([slots[x] for x in on_host], [slots[x] for x in on_device]))

    return run


def loop_action(step: Loop, slot: Any, condition: Run, body: Run, blind: bool) -> Action:
    """Without numbers it takes one step."""
    sources, targets = [slot[x] for x in step.arguments], [slot[x] for x in step.results]

    def run(slots: Slots) -> None:
        operands = [slots[x] for x in sources]
        while True:
            (flag,) = condition((), operands)
            if not (blind or _holds(flag)):
                break
            operands[: len(targets)] = body((), operands)  # dropping the old ones frees them
            if blind:
                break
        _store(slots, targets, operands)

    return run
