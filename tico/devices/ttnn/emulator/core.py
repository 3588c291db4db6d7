"""The emulator's tensors, and the rules that hold for every call: formats, lifetimes, views, padding and traces."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from tico.devices.ttnn.device import Device
from tico.devices.ttnn.emulator.formats import poison, rounded
from tico.devices.ttnn.emulator.kernels import kernel_of
from tico.devices.ttnn.emulator.table import EMULATIONS, Fault
from tico.program.calls import FUNCTIONS, shared_operand, written_operand
from tico.program.calls.table import specs_of
from tico.program.specs import INT32, TILE, Spec
from tico.program.steps import Call, DeviceTensor
from tico.program.target import target_of
from tico.support.arguments import as_tuple


@dataclass(eq=False)
class Buffer:
    """Device memory. Whatever may be a view of it is treated as one."""

    contents: dict[int, torch.Tensor] = field(default_factory=dict)
    """The numbers of each tensor that lies here and is still valid. Empty once released."""
    fill: float | None = None
    """What the tile padding holds. None is poison: a call that depends on it gives NaN."""
    is_poisoned: bool = False
    """Its NaNs come from poison. Kernels would lose them, so a call that reads it computes ideally and keeps them."""


@dataclass(eq=False)
class Emulated:
    spec: Spec
    buffer: Buffer = field(default_factory=Buffer)

    def read(self) -> torch.Tensor:
        data = self.buffer.contents.get(id(self))
        if data is None:
            cause = "overwritten through a view" if self.buffer.contents else "released, by itself or through a view"
            raise Fault(f"a tensor ({self.spec}) is used after it was {cause}")
        return data

    def write(self, data: torch.Tensor, fill: float | None, is_poisoned: bool = False) -> None:
        self.buffer.contents, self.buffer.fill, self.buffer.is_poisoned = {id(self): data}, fill, is_poisoned

    def spoil_padding(self) -> None:
        """A padded view has elements there, and loses them."""
        count, buffer = self.read().numel(), self.buffer
        buffer.contents = {key: data for key, data in buffer.contents.items() if data.numel() <= count}
        buffer.fill = None

    def __del__(self) -> None:
        self.buffer.contents.pop(id(self), None)


@dataclass(eq=False)
class Trace:
    actions: list[Callable[[], None]] = field(default_factory=list)
    allocated_later: WeakSet[Emulated] = field(default_factory=WeakSet)
    has_programs: bool = True


class Emulator(Device):
    name = "emulator"
    uploads_shards = True
    overlaps_uploads = True
    is_ideal = False
    """Each call gives its meaning, rounded once. That tells a wrong Program from a kernel's rounding."""

    def __init__(self, arch: str = target_of().arch) -> None:
        super().__init__()
        self.arch = arch
        self.capturing: Trace | None = None
        self._traces: list[Trace] = []
        self._is_fenced = False
        self._queued: list[Callable[[], None]] = []
        """Replays that were started. They run as late as they may, which shows an upload that comes too early."""
        self.programs: set[object] = set()
        """A token for each call that has run, in place of ttnn's program cache."""

    def bind(self, call: Call) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        return _BoundCall(self, call), list(call.args), dict(call.kwargs)

    def allocate(self, spec: Spec) -> Emulated:
        tensor = Emulated(spec)
        for trace in () if self._is_fenced else self._traces:
            trace.allocated_later.add(tensor)
        return tensor

    def enqueue(self, action: Callable[[], None]) -> None:
        if self.capturing is None:
            self.synchronize()
            action()
        else:
            self.capturing.actions.append(action)

    def upload(self, data: torch.Tensor, spec: Spec) -> Emulated:
        tensor = self.allocate(spec)
        self.write(data, spec, tensor)
        return tensor

    def write(self, data: torch.Tensor, spec: Spec, target: Emulated) -> None:
        self.synchronize()
        self.write_ahead(data, spec, target)

    def write_ahead(self, data: torch.Tensor, spec: Spec, target: Emulated) -> None:
        self._forbid_in_capture("write from the host")
        if spec.dtype.is_block_float and spec.layout is not TILE:
            raise Fault("block floats exist only in tiles")
        target.write(rounded(data.clone(), spec.dtype), 0)

    def download(self, tensor: Emulated) -> torch.Tensor:
        self._forbid_in_capture("read to the host")
        self.synchronize()
        return _live(tensor).read().clone(memory_format=torch.contiguous_format)

    def deallocate(self, tensor: Emulated) -> None:
        self.enqueue(lambda: tensor.buffer.contents.clear())

    def capture(self, run: Callable[[], None]) -> Trace:
        self._forbid_in_capture("capture another")
        trace = self.capturing = Trace()
        self._is_fenced = False
        try:
            run()
        finally:
            self.capturing = None
        self._traces.append(trace)
        return trace

    def fence_traces(self) -> bool:
        self._is_fenced = True
        return True

    def start_replay(self, trace: Trace, results: list[Emulated]) -> Future[list[torch.Tensor]]:
        ticket: Future[list[torch.Tensor]] = Future()

        def run() -> None:
            later, self._queued = self._queued, []
            try:
                self.replay(trace)
                ticket.set_result(list(map(self.download, results)))
            except Exception as error:
                ticket.set_exception(error)
            finally:
                self._queued = later

        self._queued.append(run)
        return ticket

    def collect(self, ticket: Future[list[torch.Tensor]]) -> list[torch.Tensor]:
        while self._queued and not ticket.done():
            self._queued.pop(0)()
        if not ticket.done():
            raise Fault("the replay was interrupted")
        return ticket.result()

    def synchronize(self) -> None:
        while self._queued:
            self._queued.pop(0)()

    def replay(self, trace: Trace) -> None:
        self.synchronize()
        if trace not in self._traces:
            raise Fault("the trace was released")
        if not trace.has_programs:
            raise Fault("the trace's programs are no longer cached")
        # A replay writes where its temporaries lay, and a later buffer may lie there now.
        for tensor in trace.allocated_later:
            if tensor.buffer.contents:
                tensor.write(poison(tensor.spec.shape, tensor.spec.dtype), None, is_poisoned=True)
        for action in trace.actions:
            action()

    def release_trace(self, trace: Trace) -> None:
        self._traces.remove(trace)
        self._is_fenced = False

    def cached_programs(self) -> int:
        return len(self.programs)

    def clear_programs(self) -> None:
        self.synchronize()
        self.programs.clear()
        for trace in self._traces:
            trace.has_programs = False

    def _forbid_in_capture(self, what: str) -> None:
        if self.capturing is not None:
            raise Fault(f"a trace cannot {what}")


def _live(tensor: Emulated | None) -> Emulated:
    if tensor is None:
        raise Fault("a tensor is used before it is made or after it was released")
    return tensor


def _handles(planned: Any, given: Any) -> list[tuple[DeviceTensor, Emulated]]:
    """The tensors of an argument as the Program has it, each with what the executor gave for it."""
    if isinstance(planned, DeviceTensor):
        return [(planned, _live(given))]
    if isinstance(planned, (list, tuple)) and planned and isinstance(planned[0], DeviceTensor):
        return [(tensor, _live(handle)) for tensor, handle in zip(planned, given)]
    return []


def _numbers(argument: Any) -> Any:
    if isinstance(argument, Emulated):
        return argument.read()
    return [_numbers(item) for item in argument] if isinstance(argument, list) else argument


class _BoundCall:
    """One step's call. ttnn's rules are checked again here, since planners change calls after they are built."""

    def __init__(self, device: Emulator, call: Call) -> None:
        self._device, self._call = device, call
        self._function, self._emulation = FUNCTIONS[call.function], EMULATIONS[call.function]
        self._kernel = kernel_of(call, device.arch)
        described = specs_of((call.args, call.kwargs))
        self._specs = self._function.result_specs(*described)
        given: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
        fills = self._function.needed_fills(*described)
        self._needed_fills = [(given[place], fill) for place, fill in fills.items() if given[place].spec.is_padded]
        for spec, result in zip(self._specs, call.results, strict=True):
            if (spec.shape, spec.dtype, spec.layout) != (result.shape, result.dtype, result.layout):
                raise Fault(f"the result is {spec}, but the Program expects {result.spec}")
        self._written, self._shared = written_operand(call), shared_operand(call)
        # Rounding such a result would cost more than the call. A number among the arguments does need it.
        self._only_moves = self._function.exact and not any(isinstance(item, int | float) for item in call.args)
        self._program = object()

    def __call__(self, *args: Any, return_weights_and_bias: bool = False, **kwargs: Any) -> Any:
        device, call = self._device, self._call
        if device.capturing is not None and self._program not in device.programs:
            raise Fault("a call must have run once before a trace captures it")
        device.programs.add(self._program)
        pairs = (*zip(call.args, args), *((call.kwargs[key], item) for key, item in kwargs.items()))
        operands = dict(pair for planned, given in pairs for pair in _handles(planned, given))
        if self._written is not None:
            results = [operands[self._written]]
        elif self._shared is not None:
            results = [Emulated(self._specs[0], operands[self._shared].buffer)]
        else:
            results = [device.allocate(spec) for spec in self._specs]
        device.enqueue(partial(self._execute, args, self._function.own_arguments(kwargs), operands, results))
        result = results[0] if len(results) == 1 else results
        if return_weights_and_bias:
            return result, [kwargs.get(keyword) for keyword in self._function.prepares]
        return result

    def _execute(
        self, args: Any, kwargs: dict[str, Any], operands: dict[DeviceTensor, Emulated], results: list[Emulated]
    ) -> None:
        if self._written is not None:
            results[0].read()  # a destination must be alive too
        meets_poison = any(operand.buffer.is_poisoned for operand in operands.values())
        kernel = None if meets_poison or self._device.is_ideal else self._kernel
        compute = kernel or self._emulation
        computed = compute(*map(_numbers, args), **{key: _numbers(item) for key, item in kwargs.items()})
        reads_poison = any(operands[x].buffer.fill != fill for x, fill in self._needed_fills)
        if self._function.spoils_fill:
            for operand in operands.values():
                operand.spoil_padding()
        parts = as_tuple(computed)
        for data, spec, result in zip(parts, self._specs, results, strict=True):
            if data.shape != spec.shape:
                raise Fault(f"the emulation gives the shape {list(data.shape)}, but {spec} is declared")
            if reads_poison:
                data = poison(spec.shape, spec.dtype)
            elif kernel is None:
                data = self._stored(data, spec)
            if self._shared is None or self._written is not None:
                result.write(data, spec.fill, reads_poison or (meets_poison and bool(data.isnan().any())))
            else:
                result.buffer.contents[id(result)] = data
                result.buffer.fill = result.buffer.fill if spec.fill is None else spec.fill

    def _stored(self, data: torch.Tensor, spec: Spec) -> torch.Tensor:
        if self._only_moves and not spec.dtype.is_block_float:
            return data
        stored = rounded(data, spec.dtype)
        if spec.dtype is INT32 and self._is_int64() and not torch.equal(stored, data.long()):
            raise Fault('an int64 result does not fit the device\'s int32. Keep it smaller, or run on device="cpu"')
        return stored

    def _is_int64(self) -> bool:
        value = self._call.results[0].value
        return value is not None and str(value.dtype) == "int64"
