"""The one loop that runs a Program, on real ttnn and on the emulator alike.

Each step is resolved once into an action on a list of slots, one for each tensor.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import count
from operator import length_hint
from typing import Any

import torch

from tico import kernels
from tico.devices.ttnn.device import reason_of
from tico.devices.ttnn.execution import transfers
from tico.devices.ttnn.execution.binding import Action, CallRows, Slots, release_row, rows_of, run_rows
from tico.devices.ttnn.execution.control import Run, branch_action, loop_action
from tico.devices.ttnn.execution.failures import advice_on, drop_locals, failure_of
from tico.devices.ttnn.execution.guard import check_guard
from tico.devices.ttnn.execution.store import Kept, Store
from tico.errors import DeviceError, InputError, TicoError
from tico.program.buffers import Buffers
from tico.program.calls import FUNCTIONS, written_operand
from tico.program.listing import format_call, format_source, format_step, format_type
from tico.program.per_chip import each
from tico.program.specs import Memory
from tico.program.steps import (
    Branch,
    Call,
    DeviceTensor,
    Download,
    HostStep,
    HostTensor,
    Loop,
    Program,
    Release,
    Step,
    Tensor,
    Upload,
    Yield,
)

Plan = list[tuple[Step, Action]]
Read = Callable[[Tensor], torch.Tensor]
Hook = Callable[[Step, Read], None]
"""Called after each step, with a function that copies any live tensor to the host."""


def describe(step: Step) -> str:
    """The step with its operands' types, and the user's line that it came from."""
    action = format_step(step, lambda tensor: f"<{format_type(tensor)}>")
    place = format_source(step.source)
    return f"{action}\n  from {place}  {step.source.text}".rstrip() if place else action


def _announced(announce: Callable[[], None], action: Action, slots: Slots) -> None:
    announce()
    action(slots)


class Executor:
    """A Program bound to a device, with its weights there.

    With `blind` it makes the same calls but needs no numbers: it uploads zeros and skips the host's operators.
    """

    def __init__(self, program: Program, store: Store, blind: bool = False) -> None:
        self.program = program = store.device.adapted(program)
        self.device = store.device
        self._warm_in: int | None = None
        self._programs: Counter[int] = Counter()  # for each epoch of ttnn's program cache, how many this has added
        self.current: Step | None = None
        """The step that a run with a hook is at, for whoever watches the clock."""
        self._store = store
        self._deallocate = self.device.deallocate
        self._weights = {weight.tensor: weight for weight in program.weights}
        self._kept: list[Kept] = []
        self.slot: dict[Tensor, int] = defaultdict(count().__next__)
        self._is_blind = blind or not self.device.gives_numbers
        self._nested: list[Executor] = []
        self._hook: Hook | None = None
        self._yielded: list[Any] = []
        self._unknown = self._without_numbers(blind)
        self._calls = CallRows(self.slot)
        self.plan: Plan = [(step, self._bind(step)) for step in program.steps]
        self._watch_states()
        self._show_progress()
        self._rows = rows_of(action for _, action in self.plan)
        self._inputs = [self.slot[tensor] for tensor in program.inputs]
        self._outputs = [self.slot[tensor] for tensor in program.outputs]
        self._stand_ins = [transfers.zeros(tensor, "meta") for tensor in program.outputs]
        self._downloaded = {self.slot[step.result] for step in program.steps if isinstance(step, Download)}
        try:
            self._at_start = self._lasting_slots()
        except BaseException as error:
            self._kept.clear()
            drop_locals(error)
            if isinstance(error, TicoError | Warning) or not isinstance(error, Exception):
                raise
            raise DeviceError(
                f"The {self.device.name} device could not take the model's weights: "
                f"{reason_of(error)}{advice_on(error)}"
            ) from error

    @property
    def is_warm(self) -> bool:
        """Whether every call has run, and ttnn still has its program."""
        return self._warm_in == self.device.cache_epoch

    def take_as_warm(self) -> None:
        self._warm_in = self.device.cache_epoch

    def __call__(self, inputs: Sequence[torch.Tensor], hook: Hook | None = None) -> list[torch.Tensor]:
        slots = self.start(inputs)
        try:
            if self.is_warm:
                self.run(self.plan, slots, hook)
            else:
                self._warm_up(slots, hook)
            return self.finish(slots)
        finally:
            slots.clear()  # or a traceback would keep device memory

    def _warm_up(self, slots: Slots, hook: Hook | None) -> None:
        device = self.device
        device.trim_programs()
        epoch, before = device.cache_epoch, device.cached_programs()
        try:
            with device.beside_traces():  # ttnn keeps tables and prepared weights with its programs
                self.run(self.plan, slots, hook)
        finally:
            self._programs = Counter({epoch: self._programs[epoch] + device.cached_programs() - before})
        self._warm_in = epoch

    def may_write_states(self) -> None:
        """Say that the steps may run where nobody sees them: in a trace, or in a run that was given up."""
        if self.program.states:
            self._store.state_written.set()

    def close(self) -> None:
        """Let go of the weights now, whoever still refers to this object."""
        for nested in self._nested:
            nested.close()
        for held in (self._at_start, self._kept, self.plan, self._rows):
            held.clear()
        self.device.idle_programs += self._programs.pop(self.device.cache_epoch, 0)

    def start(self, inputs: Sequence[torch.Tensor]) -> Slots:
        slots = self._at_start.copy()
        for slot, tensor in zip(self._inputs, inputs):
            slots[slot] = tensor
        return slots

    def run(self, plan: Plan, slots: Slots, hook: Hook | None = None) -> None:
        watcher, self._hook = self._store.watcher, hook
        if hook is None and watcher is None:
            return self._run_plainly(plan, slots)
        read = partial(self.read, slots=slots)
        for step, action in plan:
            self.current = step
            make = partial(self._run_plainly, [(step, action)], slots)
            watcher(step, read, make) if watcher and isinstance(step, Call) else make()
            if hook is not None:
                hook(step, read)

    def _run_plainly(self, plan: Plan, slots: Slots) -> None:
        rows = iter(self._rows if plan is self.plan else rows_of(action for _, action in plan))
        try:
            run_rows(rows, slots)
        except BaseException as error:
            drop_locals(error)
            if not isinstance(error, Exception):
                raise
            raise self.explained(error, plan[-1 - length_hint(rows)][0]) from error

    def finish(self, slots: Slots) -> list[torch.Tensor]:
        if not self.device.gives_numbers:
            return [tensor.detach() for tensor in self._stand_ins]
        outputs, fresh = [], set(self._downloaded)
        for slot in self._outputs:
            outputs.append(slots[slot] if slot in fresh else each(torch.clone, slots[slot]))
            fresh.discard(slot)
        return outputs

    def explained(self, error: Exception, step: Step) -> TicoError:
        if isinstance(error, TicoError) and isinstance(step, Branch | Loop):  # the nested step has explained it
            return error
        if isinstance(error, InputError):
            place = format_source(step.source)
            return InputError(f"{error}\n  used at {place}  {step.source.text}".rstrip() if place else str(error))
        where = "The host" if isinstance(step, HostStep) else f"The {self.device.name} device"
        message = f"{where} could not run a step: {reason_of(error)}\n  in {describe(step)}{advice_on(error)}"
        if isinstance(step, Call) and self._warm_in is None:
            return failure_of(step, error, message)
        return DeviceError(message)

    def read(self, tensor: Tensor, slots: Slots) -> torch.Tensor:
        """A live tensor's numbers. A weight's are made again, since it may be large, or not on the device at all."""
        if isinstance(tensor, DeviceTensor) and tensor in self._weights:
            return each(transfers.to_device, self._weights[tensor].make(), tensor.spec, "A weight")
        content = slots[self.slot[tensor]]
        return content if isinstance(tensor, HostTensor) else self.device.download(content)

    def _without_numbers(self, blind: bool) -> set[Tensor]:
        """The host tensors whose numbers mean nothing, so that no check or kernel may judge them."""
        unknown: set[Tensor] = set(self.program.inputs if blind else ())
        if blind or not self.device.gives_numbers:
            for step in self.program.steps:
                if isinstance(step, Download) or unknown.intersection(step.operands):
                    unknown.update(step.results)
        return unknown

    def _watch_states(self) -> None:
        states = {state.tensor for state in self.program.states}
        buffers = Buffers(self.program.calls if states else ())
        for place, (step, action) in enumerate(self.plan if states else ()):
            if isinstance(step, Call) and (written := written_operand(step)) and buffers.owner(written) in states:
                self.plan[place] = step, partial(_announced, self._store.state_written.set, action)
                return

    def _show_progress(self) -> None:
        if (heartbeat := self.device.heartbeat) is None:
            return
        calls = [(place, step) for place, (step, _) in enumerate(self.plan) if isinstance(step, Call)]
        for number, (place, call) in enumerate(calls, 1):
            subject = f"call {number} of {len(calls)}, {call.function} {format_source(call.source)}".strip()
            self.plan[place] = call, partial(_announced, partial(heartbeat.beat, subject), self.plan[place][1])

    def _lasting_slots(self) -> Slots:
        lasting: dict[int, Any] = {}
        for weight in self.program.weights:
            if weight.tensor.memory is not Memory.HOST:
                self._kept.append(self._store.weight(weight))
                lasting[self.slot[weight.tensor]] = self._kept[-1].content
        for state in self.program.states:
            lasting[self.slot[state.tensor]] = self._store.state(state)
        for tensor, slot in self.slot.items():
            if isinstance(tensor, HostTensor) and tensor.constant is not None:
                lasting[slot] = tensor.constant()
        return [lasting.get(slot) for slot in range(len(self.slot))]

    def _bind(self, step: Step) -> Action:
        try:
            match step:
                case Call():
                    return self._bind_call(step)
                case Upload():
                    return self._bind_upload(step)
                case Download():
                    return self._bind_download(step)
                case HostStep():
                    return self._bind_host_step(step)
                case Branch():
                    sides = [self._bind_nested(step.then), self._bind_nested(step.otherwise)]
                    return branch_action(step, self.slot, sides, self._is_blind)
                case Loop():
                    condition, body = self._bind_nested(step.condition), self._bind_nested(step.body)
                    return loop_action(step, self.slot, condition, body, self._is_blind)
                case Yield():
                    places = [self.slot[tensor] for tensor in step.operands]
                    return lambda slots: self._yielded.extend(slots[place] for place in places)
                case Release():
                    return self._bind_release(step)
        except Exception as error:
            raise self.explained(error, step) from error

    def _bind_nested(self, program: Program) -> Run:
        nested = copy(self)  # so that a subclass sees the nested calls too
        Executor.__init__(nested, program, self._store, self._is_blind)
        self._nested.append(nested)
        return lambda inputs, arguments: nested._run_nested(inputs, arguments, self._hook)

    def _run_nested(self, inputs: Sequence[Any], arguments: Sequence[Any], hook: Hook | None) -> list[Any]:
        """What the Program yields, or else its outputs."""
        if not self._is_blind and (self.program.guard.limits or self.program.guard.hidden_rows):
            each(check_guard, self.program.guard, list(inputs))
        slots = self.start(inputs)
        try:
            for tensor, handle in zip(self.program.arguments, arguments, strict=True):
                if tensor in self.slot:
                    slots[self.slot[tensor]] = handle
            self.run(self.plan, slots, hook) if self.is_warm else self._warm_up(slots, hook)
            return [*self._yielded, *(slots[slot] for slot in self._outputs)]
        finally:
            slots.clear()
            self._yielded.clear()

    def _bind_call(self, call: Call) -> Action:
        function, args, kwargs = self.device.bind(call)
        if FUNCTIONS[call.function].prepares:
            function = self._with_prepared_weights(call, function, kwargs)
        return self._calls.row(function, args, kwargs, call.results)

    def _with_prepared_weights(self, call: Call, function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """`function` with its host weights, taken out of `kwargs`, supplied in the form that it last returned."""
        keywords = FUNCTIONS[call.function].prepares
        weights = {keyword: self._weights[kwargs.pop(keyword)] for keyword in keywords if keyword in kwargs}
        # How ttnn lays a weight out depends on the whole call.
        key = (format_call(call, format_type), *(weight.key for weight in weights.values()))
        kept, store = self._store.place(key, weights), self._store

        def run(*args: Any, **options: Any) -> Any:
            if kept.content is not None:
                return function(*args, **options, **kept.content)
            on_host = {keyword: store.upload(weight) for keyword, weight in weights.items()}
            result, prepared = function(*args, **options, **on_host, return_weights_and_bias=True)
            kept.content = {keyword: tensor for keyword, tensor in zip(keywords, prepared) if keyword in weights}
            return result

        return run

    def converter(self, step: Upload) -> Callable[[Slots], torch.Tensor]:
        """From the slots to the data that the device takes for `step`."""
        source, spec, bounds = self.slot[step.host], step.result.spec, step.bounds
        if step.host in self._unknown:
            return lambda slots: transfers.blank(spec)
        name = repr(step.host.name) if step.host.name else "A tensor"
        convert = transfers.converter(spec, name, bounds)

        def prepared(data: torch.Tensor) -> torch.Tensor:
            data = data[slice(*step.rows)] if step.rows else data
            for shape, order in step.permutes:
                data = data.reshape(shape).permute(order)
            if step.windows:
                lines, zeros, size = step.windows
                data = torch.nn.functional.pad(data.reshape(lines), (0, 0, *zeros)).unfold(1, size, 1)
            return convert(getattr(data, step.cast)() if step.cast else data)

        return lambda slots: each(prepared, slots[source])

    def _bind_upload(self, step: Upload) -> Action:
        convert, upload, target = self.converter(step), self.device.upload, self.slot[step.result]

        def run(slots: Slots) -> None:
            slots[target] = upload(convert(slots), step.result.spec)

        return run

    def _bind_download(self, step: Download) -> Action:
        download, source, target = self.device.download, self.slot[step.tensor], self.slot[step.result]
        if not self.device.gives_numbers:
            require_alive = self.device.require_alive
            return lambda slots: require_alive(slots[source])

        def run(slots: Slots) -> None:
            slots[target] = each(transfers.to_host, download(slots[source]), step.result)

        return run

    def _bind_host_step(self, step: HostStep) -> Action:
        sources = [self.slot[tensor] for tensor in step.operands]
        targets = [self.slot[tensor] for tensor in step.results]
        if self._unknown.intersection(step.operands):
            return lambda slots: None

        def run(slots: Slots) -> None:
            results = each(kernels.run_node, step.node, [slots[source] for source in sources])
            for target, result in zip(targets, results):
                slots[target] = result

        return run

    def _bind_release(self, step: Release) -> Action:
        return release_row(self._deallocate if step.force else None, self.slot[step.tensor])
