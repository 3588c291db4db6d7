"""A list of calls over numbered slots, and the loop that runs it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from tico.devices.backend import Observer
from tico.devices.cpu.binding import BoundKernel, Context
from tico.devices.cpu.weights import dense_copy
from tico.ir import Graph, Node, Value
from tico.kernels.registry import KERNEL_ERRORS, failure

_Step = tuple[Node, Callable[..., Any], Callable[[list[Any]], Any], int | slice, list[int]]
"""The node, its kernel, what fetches the operands, where the results go, and the slots that are then free."""


def _fetcher(places: Sequence[int]) -> Callable[[list[Any]], Any]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _as_it_lies(state: Tensor) -> Tensor:
    """A state may have any strides, and a paged cache has chosen its own."""
    return state


class Schedule:
    """Kernels return views, even of inputs and weights, so a result is copied unless it is among `owned`.

    `owned` has the indices of the graph's results, the new state included, whose memory nothing else shares.
    """

    def __init__(
        self, graph: Graph, context: Context, calls: Iterable[BoundKernel], owned: Collection[int] = ()
    ) -> None:
        made = list(calls)
        read = dict.fromkeys([*(value for call in made for value in call.operands), *graph.end.inputs])
        constants = {value: value.data.tensor() for value in read if value.data}
        results = [value for call in made for value in call.node.outputs]
        order = [*graph.inputs, *graph.state_before.values(), *constants, *results]
        slot = {value: place for place, value in enumerate(order)}
        self._state, self._state_names = context.state, list(graph.state_before)
        self._rest: list[Any] = [*constants.values(), *[None] * len(results)]
        finished = [
            (slot[value], Tensor.contiguous if place in owned else dense_copy)
            for place, value in enumerate(graph.end.inputs)
        ]
        self._outputs = finished[: len(graph.outputs)]
        self._changed = [
            (name, place, finish if finish is dense_copy else _as_it_lies)
            for (name, before), (place, finish) in zip(graph.state_before.items(), finished[len(graph.outputs) :])
            if place != slot[before]
        ]
        self._steps: list[_Step] = []
        needed: set[Value] = set(graph.end.inputs)
        for node, kernel, operands in reversed(made):
            dying = [slot[value] for value in {*operands, *node.outputs} if value.node and value not in needed]
            needed.update(operands)
            first, count = slot[node.output], len(node.outputs)
            target = first if count == 1 else slice(first, first + count)
            self._steps.append((node, kernel, _fetcher([slot[value] for value in operands]), target, dying))
        self._steps.reverse()

    def run(self, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        names = self._state_names
        slots: list[Any] = [*inputs, *(map(self._state.__getitem__, names) if names else ()), *self._rest]
        for node, kernel, fetch, target, dying in self._steps:
            try:
                slots[target] = kernel(*fetch(slots))
            except KERNEL_ERRORS as error:
                raise failure(node, error) from error
            if observer is not None:
                results: Any = slots[target]
                for value, tensor in zip(node.outputs, results if node.outputs[1:] else [results]):
                    observer(value, tensor)
            for place in dying:
                slots[place] = None
        if names:
            self._state.replace([(name, finish(slots[place])) for name, place, finish in self._changed])
        outputs = []
        for place, finish in self._outputs:
            outputs.append(finish(slots[place]))
        return outputs
