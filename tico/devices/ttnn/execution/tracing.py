"""`trace=True`: capture a Program's calls once, and replay them.

ttnn's rules: every call has run before, the inputs exist before the capture, nothing is read or written from the
host inside it, and a replay may overwrite any buffer that was allocated after it, unless that was done inside
`Device.beside_traces`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from tico.devices.ttnn.device import reason_of
from tico.devices.ttnn.execution import transfers
from tico.devices.ttnn.execution.executor import Action, Executor, Hook, Plan, Slots
from tico.errors import DeviceError, TicoError
from tico.program.buffers import Buffers
from tico.program.calls import written_operand
from tico.program.listing import format_source
from tico.program.specs import DRAM
from tico.program.steps import (
    Branch,
    Call,
    DeviceTensor,
    Download,
    HostTensor,
    Loop,
    Program,
    Release,
    Step,
    Tensor,
    Upload,
)


class Untraceable(DeviceError):
    """The host works between a Program's calls."""


def traceable(program: Program) -> Program:
    """The same Program in three parts: the host's work and the uploads, the calls, the downloads and the rest."""
    if decisions := [step for step in program.steps if isinstance(step, Branch | Loop)]:
        names = ", ".join(f"a {type(x).__name__.lower()} {format_source(x.source)}".strip() for x in decisions)
        raise Untraceable(
            f"trace=True needs the same calls in every run, but the host decides between them ({names}). "
            "Run without a trace."
        )
    buffers = Buffers(program.calls)
    steps = _with_results_in_dram(_copy_before_overwrite(program.steps, buffers))
    buffers = Buffers(step for step in steps if isinstance(step, Call))
    crossing = [step.result for step in steps if isinstance(step, Upload)]
    crossing += [step.tensor for step in steps if isinstance(step, Download)]
    lasting = {buffers.owner(tensor) for tensor in crossing}
    before: list[Step] = []
    body: list[Step] = []
    after: list[Step] = []
    late: set[Tensor] = set()
    for step in steps:
        if isinstance(step, Release) and buffers.owner(step.tensor) in lasting:
            body += [replace(step, force=False)] * (step.tensor.memory is not DRAM)
        elif isinstance(step, (Call, Release)):
            body.append(step)
        elif not isinstance(step, Download) and not late.intersection(step.operands):
            before.append(step)
        elif isinstance(step, Upload):
            names = ", ".join(f"{each.operator} {format_source(each.source)}".strip() for each in program.host_steps)
            raise Untraceable(
                f"trace=True needs all the calls in one stretch, but the host works between them ({names}). "
                "Run without a trace."
            )
        else:
            after.append(step)
            late.update(step.results)
    return replace(program, steps=[*before, *body, *after])


def _copy_before_overwrite(steps: list[Step], buffers: Buffers) -> list[Step]:
    """Downloads move to the end, so one whose tensor is overwritten later reads a copy."""
    overwritten: set[DeviceTensor] = set()
    backwards: list[Step] = []
    for step in reversed(steps):
        if isinstance(step, Call) and (written := written_operand(step)) is not None:
            overwritten.add(buffers.owner(written))
        if isinstance(step, Download) and buffers.owner(step.tensor) in overwritten:
            copy = DeviceTensor(step.tensor.spec.like())
            backwards += [replace(step, tensor=copy), Call("ttnn.clone", (step.tensor,), {}, (copy,), step.source)]
        else:
            backwards.append(step)
    return backwards[::-1]


def _with_results_in_dram(steps: list[Step]) -> list[Step]:
    """A trace keeps its results' buffers, and every other Program counts on all of L1."""
    moved: list[Step] = []
    for step in steps:
        if isinstance(step, Download) and step.tensor.memory is not DRAM:
            copy = DeviceTensor(step.tensor.spec.like(memory=DRAM))
            moved.append(Call("ttnn.to_memory_config", (step.tensor, DRAM), {}, (copy,), step.source))
            step = replace(step, tensor=copy)
        moved.append(step)
    return moved


@dataclass
class _Trace:
    handle: Any
    buffers: dict[int, Any]
    """Its inputs and results, by slot."""
    epochs: tuple[int, int]
    settle: Callable[[], None] | None = None
    """Waits for the replay that was started last, if nobody has yet."""


class Replayer:
    """Runs the Executor of a `traceable` Program: the first time as it is, and from then on as a trace.

    `start` takes turns between two traces with inputs of their own, so that it fills those of one while the other runs.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._device = device = executor.device
        plan, slot = executor.plan, executor.slot
        on_device = [place for place, (step, _) in enumerate(plan) if isinstance(step, (Call, Release))]
        start, end = (on_device[0], on_device[-1] + 1) if on_device else (0, 0)
        self._before, self._body, self._after = plan[:start], plan[start:end], plan[end:]
        self._refill, self._refill_ahead = self._refilling(device.write), self._refilling(device.write_ahead)
        self._uploaded = [slot[step.result] for step, _ in self._before if isinstance(step, Upload)]
        self._downloads = [step for step, _ in self._after if isinstance(step, Download)]
        self._last_on_host: Plan = [(step, action) for step, action in self._after if not isinstance(step, Download)]
        late = [*executor.program.outputs, *(x for step, _ in self._last_on_host for x in step.operands)]
        self._read_late = {slot[x] for x in late if isinstance(x, HostTensor) and x.constant is None}
        self._traces: dict[int, _Trace] = {}
        self._turn = 0

    @property
    def is_ready(self) -> bool:
        """Whether the next run is a replay."""
        return self._executor.is_warm and bool(self._body)

    @cached_property
    def _last_call(self) -> Step:
        return next((step for step, _ in reversed(self._body) if isinstance(step, Call)), self._body[-1][0])

    def __call__(self, inputs: Sequence[torch.Tensor], hook: Hook | None = None) -> list[torch.Tensor]:
        """`hook` sees the calls of a replay as one step, their last."""
        executor = self._executor
        if not self.is_ready:
            return executor(inputs, hook)
        slots = executor.start(inputs)
        try:
            trace = self._filled(0, self._refill, slots, hook)
            executor.may_write_states()
            executor.run([(self._last_call, lambda _: self._device.replay(trace.handle)), *self._after], slots, hook)
            return executor.finish(slots)
        finally:
            slots.clear()

    def start(self, inputs: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Queue a replay, and return what waits for its results. The caller may then change `inputs`."""
        executor, slots = self._executor, self._executor.start(inputs)
        try:
            trace = self._filled(self._turn, self._refill_ahead, slots)
            on_host: Slots = [x if isinstance(x, torch.Tensor) else None for x in slots]
            for slot in self._read_late:
                on_host[slot] = None if on_host[slot] is None else on_host[slot].clone()
            results = [slots[executor.slot[step.tensor]] for step in self._downloads]
            ticket = self._as_last_call(self._device.start_replay, trace.handle, results)
        finally:
            slots.clear()
        outcome: Future[list[torch.Tensor]] = Future()
        trace.settle, self._turn = partial(self._collect, ticket, on_host, outcome), 1 - self._turn

        def wait() -> list[torch.Tensor]:
            with self._device.claimed():
                if not outcome.done():
                    _settle(trace)
            return outcome.result()

        return wait

    def close(self) -> None:
        for turn in list(self._traces):
            self._release(turn)

    def _collect(self, ticket: Any, slots: Slots, outcome: Future[list[torch.Tensor]]) -> None:
        executor = self._executor
        try:
            for step, data in zip(self._downloads, self._as_last_call(self._device.collect, ticket)):
                slots[executor.slot[step.result]] = transfers.to_host(data, step.result)
            executor.run(self._last_on_host, slots)
            outcome.set_result(executor.finish(slots))
        except Exception as error:  # it belongs to whoever waits for these results
            outcome.set_exception(error)

    def _as_last_call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            raise self._executor.explained(error, self._last_call) from error

    def _filled(self, turn: int, refill: Plan, slots: Slots, hook: Hook | None = None) -> _Trace:
        """That trace, with the inputs in its buffers, and those in `slots`."""
        if (trace := self._traces.get(turn)) is None or trace.epochs != self._epochs():
            self._release(turn)
            trace = self._traces[turn] = self._capture(slots, hook)
            return trace
        _settle(trace)
        for slot, buffer in trace.buffers.items():
            slots[slot] = buffer
        self._executor.run(refill, slots, hook)
        return trace

    def _epochs(self) -> tuple[int, int]:
        return self._device.generation, self._device.cache_epoch

    def _capture(self, slots: Slots, hook: Hook | None) -> _Trace:
        executor, device = self._executor, self._device
        with device.beside_traces():  # the inputs may be written while another trace runs
            executor.run(self._before, slots, hook)
        try:
            handle = device.capture(lambda: executor.run(self._body, slots))
        except Exception as error:
            if isinstance(error, TicoError):
                raise
            raise DeviceError(
                f"The {device.name} device could not keep a trace beside {device.live_traces} others: "
                f"{reason_of(error)}\nUse fewer shapes or sessions at a time, or run without trace=True."
            ) from error
        device.live_traces += 1
        crossing = [*self._uploaded, *(executor.slot[step.tensor] for step in self._downloads)]
        return _Trace(handle, {slot: slots[slot] for slot in crossing}, self._epochs())

    def _release(self, turn: int) -> None:
        if (trace := self._traces.pop(turn, None)) is not None:
            _settle(trace)
            self._device.live_traces -= 1
            trace.buffers.clear()
            self._device.release_trace(trace.handle)

    def _refilling(self, write: Callable[..., None]) -> Plan:
        def writer(step: Upload) -> Action:
            convert, slot = self._executor.converter(step), self._executor.slot[step.result]
            return lambda slots: write(convert(slots), step.result.spec, slots[slot])

        return [(step, writer(step) if isinstance(step, Upload) else action) for step, action in self._before]


def _settle(trace: _Trace) -> None:
    if trace.settle is not None:
        trace.settle()
        trace.settle = None
