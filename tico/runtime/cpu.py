"""The `cpu` device: the Graph in its own dtypes, with torch kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tico.ir import Graph, Model, Node, graph_text
from tico.kernels.registry import KERNEL_ERRORS, bind, failure
from tico.runtime.backend import Backend, Observer, Options, Runner


class _Step(NamedTuple):
    node: Node
    kernel: Callable[..., Any]
    operands: list[int]
    results: list[int]
    released: list[int]


def _owned(tensor: Tensor, taken: set[int]) -> Tensor:
    """Contiguous, and in memory of its own: kernels return views, even of inputs and weights."""
    storage = tensor.untyped_storage()
    if storage._cdata in taken or not tensor.is_contiguous() or storage.nbytes() != tensor.nbytes:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    taken.add(tensor.untyped_storage()._cdata)
    return tensor


class CpuRunner(Runner):
    def __init__(self, graph: Graph, state: dict[str, Tensor]) -> None:
        self._graph, self._state = graph, state
        constants = list(graph.constants())
        given = [*graph.inputs, *graph.state_before.values()]
        made = [value for node in graph.nodes for value in node.outputs]
        slot = {value: place for place, value in enumerate([*given, *constants, *made])}
        self._constants = [value.data.tensor() for value in constants if value.data]
        self._constant_storages = {tensor.untyped_storage()._cdata for tensor in self._constants}
        self._blanks: list[Any] = [None] * len(made)
        self._returned = [slot[value] for value in graph.end.inputs]

        needed, self._steps = set(graph.end.inputs), []
        for node in reversed(graph.nodes):
            dying = [value for value in {*node.inputs, *node.outputs} if value.node and value not in needed]
            needed.update(node.inputs)
            places = ([slot[value] for value in values] for values in (node.inputs, node.outputs, dying))
            self._steps.append(_Step(node, bind(node), *places))
        self._steps.reverse()
        self._sizes = {slot[value]: value.nbytes for value in made}

    def __call__(self, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        given = [*inputs, *(self._state[name] for name in self._graph.state_before)]
        slots = [*given, *self._constants, *self._blanks]
        with torch.autocast("cpu", enabled=False):
            for node, kernel, operands, results, released in self._steps:
                try:
                    result = kernel(*[slots[place] for place in operands])
                except KERNEL_ERRORS as error:
                    raise failure(node, error) from error
                for value, place, tensor in zip(node.outputs, results, result if len(results) > 1 else (result,)):
                    slots[place] = tensor
                    if observer is not None:
                        observer(value, tensor)
                for place in released:
                    slots[place] = None
        taken = self._constant_storages | {tensor.untyped_storage()._cdata for tensor in given}
        returned = [_owned(slots[place], taken) for place in self._returned]
        count = len(returned) - len(self._graph.state_before)
        self._state.update(zip(self._graph.state_before, returned[count:]))
        return returned[:count]

    def report(self) -> dict[str, Any]:
        live = peak = 0
        for step in self._steps:
            live += sum(self._sizes[place] for place in step.results)
            peak = max(peak, live)
            live -= sum(self._sizes[place] for place in step.released)
        weights = {value.data.key: value.data.nbytes for value in self._graph.constants() if value.data}
        return {
            "host_ops": [],
            "calls": len(self._steps),
            "transfers": 0,
            "layout_changes": 0,
            "weight_bytes": sum(weights.values()),
            "peak_activation_bytes": peak,
        }

    def listing(self) -> str:
        return graph_text(self._graph)


class CpuBackend(Backend):
    def __init__(self, model: Model, options: Options) -> None:
        super().__init__(model, options)
        self._state: dict[str, Tensor] = {}
        self.reset()

    def prepare(self, graph: Graph) -> Runner:
        return CpuRunner(graph, self._state)

    def reset(self) -> None:
        self._state.update((name, data.tensor()) for name, data in self.model.state.items())
