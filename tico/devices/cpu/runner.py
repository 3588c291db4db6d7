"""The backend, and running one Graph."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tico.devices.backend import Observer, Options, Runner
from tico.devices.cpu.binding import Context, bind_plainly
from tico.devices.cpu.schedule import Schedule
from tico.devices.cpu.weights import PackedWeights
from tico.devices.host import HostBackend, HostRunner
from tico.ir import Graph, Model
from tico.ir.control import has_loop
from tico.kernels.control import loops_end_after

# This guard skips autograd as inference mode does, but its results are ordinary tensors.
_without_autograd: Callable[[], Any] = getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", torch.no_grad)
_LEAST_NODES_TO_SKIP_AUTOGRAD = 4


class CpuRunner(HostRunner):
    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(graph)
        self._context = context
        self._is_short = len(graph.nodes) < _LEAST_NODES_TO_SKIP_AUTOGRAD

    @cached_property
    def _fast(self) -> Schedule:
        """The schedule is made on the first call, so that opening a file reads no weight."""
        from tico.devices.cpu.fast import fast_schedule

        return fast_schedule(self.graph.copy(), self._context)

    @cached_property
    def _plain(self) -> Schedule:
        return Schedule(self.graph, self._context, map(bind_plainly, self.graph.nodes))

    def __call__(self, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self(inputs, observer)
        if self.graph.state_before and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # otherwise the state would be read-only outside that mode
                return self(inputs, observer)
        if observer is not None:
            return self._plain.run(inputs, observer)
        if self._is_short:
            return self._fast.run(inputs)
        with _without_autograd():
            return self._fast.run(inputs)

    def close(self) -> None:
        for schedule in ("_fast", "_plain"):
            vars(self).pop(schedule, None)


class _TimedRunner(CpuRunner):
    """Only a loop can keep `cpu` from ending, so only a Graph with one watches the clock."""

    def __init__(self, graph: Graph, context: Context, timeout: float) -> None:
        super().__init__(graph, context)
        self._timeout = timeout

    def __call__(self, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        with loops_end_after(self._timeout):
            return super().__call__(inputs, observer)


class CpuBackend(HostBackend):
    def __init__(self, model: Model, options: Options) -> None:
        super().__init__(model, options)
        self._context = Context(PackedWeights(model), self.state)

    def stream_weights(self) -> None:
        """Hold a file's weights in memory only while they are read, which is slower. Call it before the first run."""
        self._context.weights.stream()

    def prepare(self, graph: Graph) -> Runner:
        if self.options.timeout is not None and has_loop(graph):
            return _TimedRunner(graph, self._context, self.options.timeout)
        return CpuRunner(graph, self._context)
