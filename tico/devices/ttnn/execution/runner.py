"""One Program on a device, ready to run, with its checks, its trace, its timeout and its report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tico.devices.backend import Observer, Options, Runner
from tico.devices.ttnn.execution.executor import Executor, Hook, Read
from tico.devices.ttnn.execution.failures import CallRefused
from tico.devices.ttnn.execution.guard import check_guard
from tico.devices.ttnn.execution.store import Store
from tico.devices.ttnn.execution.tracing import Replayer, traceable
from tico.devices.ttnn.execution.watchdog import run_within
from tico.errors import DeviceError
from tico.ir import ops
from tico.program import ledger
from tico.program.calls import FUNCTIONS
from tico.program.cost.estimate import estimate
from tico.program.cost.roofline import roofline
from tico.program.figures import figures_of
from tico.program.listing import format_program
from tico.program.per_chip import each
from tico.program.steps import Download, Program, Step

NEEDS_RESET = "The model's state may be half updated: call reset() before the next run."

Replan = Callable[[CallRefused], Program | None]
"""Gives a Program that does without the refused call, if there is one."""


class ProgramRunner(Runner):
    def __init__(self, program: Program, store: Store, options: Options, replan: Replan | None = None) -> None:
        self._store = store
        self._device = store.device
        self._timeout = options.timeout
        self._formats = options.formats
        self._target = options.target
        self._traces = options.trace
        self._replan = replan
        self._executor: Executor | None = None
        self._replayer: Replayer | None = None
        self.prepare_unaligned: Callable[[], ProgramRunner]
        """Makes the Runner for inputs that are not the multiples that this Program assumes."""
        self._unaligned: ProgramRunner | None = None
        self._adopt(program)

    def _adopt(self, program: Program) -> None:
        program = traceable(program) if self._traces else program
        executor = Executor(program, self._store)  # first, so that the weights which both use stay on the device
        self.close()
        self.program, self._executor = program, executor
        self._replayer = Replayer(executor) if self._traces else None
        self._prepares = any(FUNCTIONS[call.function].prepares for call in program.all_calls)
        self._launches: int | None = None

    def __call__(self, inputs: Sequence[torch.Tensor], observer: Observer | None = None) -> list[torch.Tensor]:
        if observer is not None and not self._device.gives_numbers:
            raise DeviceError('The mock gives no numbers to compare. Use device="emulator".')
        return self.run(inputs, _hook_for(observer) if observer else None)

    def run(self, inputs: Sequence[torch.Tensor], hook: Hook | None = None) -> list[torch.Tensor]:
        """With a `hook`, which sees every step, no trace is used and nothing falls back."""
        return self.run_program(inputs, hook)

    def run_program(self, inputs: Sequence[torch.Tensor], hook: Hook | None) -> list[torch.Tensor]:
        """On a mesh, inputs and results may be Shards."""
        with self._device.claimed():
            inputs = self._checked(inputs)
            if any((inputs[place] % size).any() for place, size in self.program.guard.multiples.items()):
                self._unaligned = self._unaligned or self.prepare_unaligned()
                return self._unaligned.run_program(inputs, hook)
            if hook is not None or self._store.watcher is not None:
                return self._counted(self.open_executor(), inputs, hook)
            while True:
                try:
                    if self._replayer is not None:
                        return self._guarded(self.open_executor(), self._replayer, inputs, None)
                    return self._counted(self.open_executor(), inputs, None)
                except CallRefused as error:
                    # A run that has changed a state cannot be made again, but the one after reset() can fall back.
                    if not self._fall_back(error) or (self.program.states and self._store.state_written.is_set()):
                        raise

    def start(self, inputs: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]] | None:
        with self._device.claimed():
            is_watched = self._timeout is not None or self._store.watcher is not None
            may_overlap = self._device.overlaps_uploads and not is_watched and not self.program.states
            if not (may_overlap and self._replayer and self._replayer.is_ready):
                return None
            return self._replayer.start(self._checked(inputs))

    def report(self) -> dict[str, Any]:
        counts_launches = self._device.launch_count() is not None
        while counts_launches and self._launches is None:  # first, as that run may fall back
            try:
                self._count_launches()
            except CallRefused as error:
                if not self._fall_back(error):
                    raise
        figures = {"arch": self._device.arch, "precision": dict(self._formats), **figures_of(self.program)}
        figures["unconfirmed"] = ledger.unconfirmed(self.program, self._device.arch, self._device.ttnn_version)
        if counts_launches:
            figures["launches"] = self._launches
        figures["roofline"] = roofline(self.program, self._target, self._launches)
        figures["estimate"] = estimate(self.program, self._target)
        return figures

    def listing(self) -> str:
        return format_program(self.program)

    def close(self) -> None:
        if self._unaligned is not None:
            self._unaligned.close()
            self._unaligned = None
        if self._executor is not None and not self._device.is_stuck():
            with self._device.claimed():
                if self._replayer is not None:
                    self._replayer.close()
                self._executor.close()
                self._executor = self._replayer = None

    def open_executor(self) -> Executor:
        if self._executor is None:
            raise DeviceError("The session is closed. Open another with tico.load().")
        return self._executor

    def _checked(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.open_executor()
        detached = [tensor.detach() if getattr(tensor, "requires_grad", False) else tensor for tensor in inputs]
        if self._store.is_torn:
            raise DeviceError(f"An earlier call failed part-way. {NEEDS_RESET}")
        if self.program.guard.limits or self.program.guard.hidden_rows:
            each(check_guard, self.program.guard, detached)
        return detached

    def _fall_back(self, error: CallRefused) -> bool:
        program = self._replan(error) if self._replan else None
        if program is not None:
            with self._device.claimed():
                self._adopt(program)
        return program is not None

    def _guarded(self, executor: Executor, run: Any, inputs: Sequence[torch.Tensor], hook: Hook | None) -> Any:
        if self._timeout is None:
            return run(inputs, hook)
        return run_within(self._timeout, executor, lambda watched: run(inputs, watched), hook)

    def _counted(self, executor: Executor, inputs: Sequence[torch.Tensor], hook: Hook | None) -> list[torch.Tensor]:
        # Preparing a convolution's weights launches operations that later runs do not.
        is_typical = hook is None and self._store.watcher is None and (executor.is_warm or not self._prepares)
        before = self._device.launch_count() if is_typical and self._launches is None else None
        outputs = self._guarded(executor, executor, inputs, hook)
        if before is not None:
            self._launches = (self._device.launch_count() or 0) - before
        return outputs

    def _count_launches(self) -> None:
        """Run on zeros until a warm run has been counted, leaving the state as it is."""
        with self._device.claimed():
            is_warm = self.open_executor().is_warm
            with self._store.with_scratch_states():
                executor = Executor(replace(self.program, outputs=[]), self._store, blind=True)
            if is_warm:
                executor.take_as_warm()
            watcher, self._store.watcher = self._store.watcher, None  # a watched run is not counted
            try:
                while self._launches is None:
                    self._counted(executor, [], None)
            finally:
                self._store.watcher = watcher
                executor.close()


def _hook_for(observer: Observer) -> Hook:
    """Show each Graph value once, from the first tensor that holds it."""
    seen = set()

    def hook(step: Step, read: Read) -> None:
        for tensor in () if isinstance(step, Download) else step.results:
            value = tensor.value
            if value is not None and value.node is not None and value not in seen and not value.made_by(ops.TRIM):
                seen.add(value)
                observer(value, read(tensor).to(value.dtype.to_torch()).reshape(value.static_shape))

    return hook
