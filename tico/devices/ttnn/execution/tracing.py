"""`trace=True`: capture a Program's calls once, and replay them.

ttnn's rules: every call has run before, the inputs exist before the capture, nothing is read or written from the
host inside it, and a replay may overwrite any buffer that was allocated after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tico.devices.ttnn.execution.executor import Action, Executor, Hook, Plan, Slots
from tico.errors import DeviceError
from tico.program.buffers import Buffers
from tico.program.calls import written_operand
from tico.program.listing import format_source
from tico.program.steps import Call, DeviceTensor, Download, Program, Release, Step, Tensor, Upload


def traceable(program: Program) -> Program:
    """The same Program in three parts: the host's work and the uploads, the calls, the downloads and the rest."""
    buffers = Buffers(program.calls)
    steps = _copy_before_overwrite(program.steps, buffers)
    crossing = [step.result for step in steps if isinstance(step, Upload)]
    crossing += [step.tensor for step in steps if isinstance(step, Download)]
    lasting = {buffers.owner(tensor) for tensor in crossing}
    before: list[Step] = []
    body: list[Step] = []
    after: list[Step] = []
    late: set[Tensor] = set()
    for step in steps:
        if isinstance(step, Release) and buffers.owner(step.tensor) in lasting:
            continue
        if isinstance(step, (Call, Release)):
            body.append(step)
        elif not isinstance(step, Download) and not late.intersection(step.operands):
            before.append(step)
        elif isinstance(step, Upload):
            names = ", ".join(f"{each.operator} {format_source(each.source)}".strip() for each in program.host_steps)
            raise DeviceError(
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


class Replayer:
    """Runs the Executor of a `traceable` Program: the first time as it is, and from then on as a trace."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._device = executor.device
        plan = executor.plan
        on_device = [place for place, (step, _) in enumerate(plan) if isinstance(step, (Call, Release))]
        start, end = (on_device[0], on_device[-1] + 1) if on_device else (0, 0)
        self._before, self._body, self._after = plan[:start], plan[start:end], plan[end:]
        self._refill: Plan = [
            (step, self._writer(step) if isinstance(step, Upload) else action) for step, action in self._before
        ]
        self._trace: Any = None
        self._generation = -1
        self._buffers: dict[int, Any] = {}

    def __call__(self, inputs: Sequence[torch.Tensor], hook: Hook | None = None) -> list[torch.Tensor]:
        """`hook` sees the calls of a replay as one step, their last."""
        executor = self._executor
        if not executor.is_warm or not self._body:
            return executor(inputs, hook)
        slots = executor.start(inputs)
        try:
            if self._generation == self._device.generation:
                for slot, buffer in self._buffers.items():
                    slots[slot] = buffer
                executor.run(self._refill, slots, hook)
            else:
                self._capture(slots, hook)
            executor.may_write_states()
            last = self._body[-1][0]
            executor.run([(last, lambda _: self._device.replay(self._trace)), *self._after], slots, hook)
            return executor.finish(slots)
        finally:
            slots.clear()

    def close(self) -> None:
        if self._trace is not None:
            self._device.release_trace(self._trace)
        self._trace, self._generation, self._buffers = None, -1, {}

    def _capture(self, slots: Slots, hook: Hook | None) -> None:
        self.close()
        executor = self._executor
        executor.run(self._before, slots, hook)
        self._trace = self._device.capture(lambda: executor.run(self._body, slots))
        crossing = [step.result for step, _ in self._before if isinstance(step, Upload)]
        crossing += [step.tensor for step, _ in self._after if isinstance(step, Download)]
        self._buffers = {executor.slot[tensor]: slots[executor.slot[tensor]] for tensor in crossing}
        self._generation = self._device.generation

    def _writer(self, step: Upload) -> Action:
        convert, slot, write = self._executor.converter(step), self._executor.slot[step.result], self._device.write
        return lambda slots: write(convert(slots), step.result.spec, slots[slot])
