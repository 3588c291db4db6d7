"""What the devices that compute in the host's memory share: state that a failed call leaves alone, and the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from tico.devices.backend import Backend, Options, Runner
from tico.ir import Data, Graph, Model, Value, graph_text
from tico.ir.data import ZeroData


class HostState:
    """The buffers that calls change. Each change is noted before it is made, so `undo` works wherever a call stops."""

    def __init__(self, saved: Mapping[str, Data]) -> None:
        self._saved = saved
        self._tensors: dict[str, Tensor] = {}
        """Those that have left their saved value, each in memory of its own."""
        self._before = self._tensors
        self._overwritten: list[Callable[[], object]] = []
        """What puts each overwritten part back."""
        self._undoing = False
        self.known_finite: dict[str, Tensor] = {}
        """For a state, the tensor in which a kernel found only finite numbers."""

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors.get(name)
        return self._saved[name].tensor() if tensor is None else tensor

    def has_changed(self, name: str) -> bool:
        return name in self._tensors

    def is_blank(self, name: str) -> bool:
        return not self.has_changed(name) and isinstance(self._saved[name], ZeroData)

    def replace(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._tensors = self._tensors | dict(tensors)

    def overwrite(self, block: Tensor, numbers: Tensor) -> None:
        """`block` is a view of a state that has changed."""
        self._overwritten.append(partial(block.copy_, block.clone()))
        block.copy_(numbers)

    def overwrite_rows(self, block: Tensor, rows: Tensor, numbers: Tensor) -> None:
        """As `overwrite`, for some places on the second axis."""
        self._overwritten.append(partial(block.index_copy_, 1, rows, block.index_select(1, rows)))
        block.index_copy_(1, rows, numbers)

    def begin(self) -> None:
        if self._undoing:  # a second interrupt stopped it
            self.undo()
        self._overwritten = []
        self._before = self._tensors

    def undo(self) -> None:
        self._undoing = True
        self.known_finite = {}
        for put_back in reversed(self._overwritten):
            put_back()
        self._tensors = self._before
        self._undoing = False

    def reset(self) -> None:
        self._tensors, self._before, self._overwritten, self.known_finite = {}, {}, [], {}


class HostBackend(Backend):
    def __init__(self, model: Model, options: Options) -> None:
        super().__init__(model, options)
        self.state = HostState(model.state)

    def begin(self) -> None:
        self.state.begin()

    def undo(self) -> None:
        self.state.undo()

    def reset(self) -> None:
        self.state.reset()

    def close(self) -> None:
        self.state.reset()


class HostRunner(Runner):
    """Reports on the file's operators, whatever the device fuses them into."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def report(self) -> dict[str, Any]:
        last_reader = {value: node for node in (*self.graph.nodes, self.graph.end) for value in node.inputs}
        live = peak = 0
        for node in self.graph.nodes:
            live += sum(value.nbytes for value in node.outputs)
            peak = max(peak, live)
            touched: set[Value] = {*node.inputs, *node.outputs}
            live -= sum(value.nbytes for value in touched if value.node and last_reader.get(value, node) is node)
        weights = {value.data.key: value.data.nbytes for value in self.graph.constants() if value.data}
        return {
            "host_ops": [],
            "calls": sum(1 for _ in self.graph.all_nodes()),
            "transfers": 0,
            "layout_changes": 0,
            "weight_bytes": sum(weights.values()),
            "peak_activation_bytes": peak,
        }

    def listing(self) -> str:
        return graph_text(self.graph)
