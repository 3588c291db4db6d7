"""The Backend of the devices that run a Program: `emulator`, `mock`, `simulator` and `ttnn`."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from tico import ledger, lowering
from tico.errors import DeviceError, TicoError
from tico.ir import Graph, Model
from tico.lowering.calls import FUNCTIONS
from tico.lowering.listing import format_program
from tico.lowering.program import Download, Program, Step
from tico.lowering.shards import each
from tico.lowering.target import target_of
from tico.runtime import report, roofline
from tico.runtime.backend import Backend, Observer, Options, Runner
from tico.runtime.device import Device, warn
from tico.runtime.executor import Executor, Hook, Read
from tico.runtime.guard import check_guard
from tico.runtime.store import Store, Watcher
from tico.runtime.tracing import Replayer, traceable
from tico.runtime.watchdog import run_within

_NEEDS_RESET = "The model's state may be half updated: call reset() before the next run."


class ProgramBackend(Backend):
    def __init__(self, model: Model, options: Options) -> None:
        self.device = self.open_device(options)
        super().__init__(model, replace(options, arch=self.device.arch))
        try:
            self._store = Store(self.device)
        except BaseException:
            self.device.close()
            raise
        self._runners: weakref.WeakSet[ProgramRunner] = weakref.WeakSet()
        self._announced: set[str] = set()
        # A finalizer, so that a session that nobody closes lets go too, at the latest when Python exits.
        self._let_go = weakref.finalize(self, _let_go, self._runners, self._store)

    def open_device(self, options: Options) -> Device:
        raise NotImplementedError

    def prepare(self, graph: Graph) -> ProgramRunner:
        if self.options.chips > 1:
            return self._prepare_for_mesh(graph)
        program = lowering.lower(graph, self.options, self.model.state)
        self._announce(program)
        with self.device.claimed():
            runner = ProgramRunner(program, self._store, self.options)
        self._runners.add(runner)
        return runner

    def _prepare_for_mesh(self, graph: Graph) -> ProgramRunner:
        from tico.lowering.mesh import lower_for_mesh
        from tico.runtime.mesh_runner import MeshRunner

        lowered = lower_for_mesh(graph, self.options, self.model.state)
        self._announce(lowered.program)
        with self.device.claimed():
            runner = MeshRunner(lowered, self._store, self.options)
        self._runners.add(runner)
        return runner

    @contextmanager
    def watching_calls(self, watcher: Watcher) -> Iterator[None]:
        self._store.watcher = watcher
        try:
            yield
        finally:
            self._store.watcher = None

    def begin(self) -> None:
        self._store.state_written.clear()

    def undo(self) -> None:
        """States change in place, so a call that fails after its first change cannot be taken back."""
        if self._store.state_written.is_set():
            self._store.is_torn = True
            if isinstance(error := sys.exc_info()[1], TicoError | KeyboardInterrupt):
                error.args = ("\n".join([*map(str, error.args), _NEEDS_RESET]),)

    def reset(self) -> None:
        with self.device.claimed():
            self._store.reset()

    def close(self) -> None:
        self._let_go()

    def _announce(self, program: Program) -> None:
        counts = report.host_lines(program)
        listing = report.listed(counts)
        if counts and not self.options.fallback:
            raise DeviceError(f"These operators need the host, which fallback=False forbids:{listing}")
        if not self._announced.issuperset(counts):
            self._announced.update(counts)
            warn(f"These operators run on the host, not on the device:{listing}")


class EmulatorBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.runtime.emulator import Emulator
        from tico.runtime.emulator.mesh import MeshEmulator

        arch = options.target.arch
        return Emulator(arch) if options.chips == 1 else MeshEmulator(arch, options.chips)


class MockBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.runtime.mock import open_mock

        if options.trace:
            raise DeviceError('Capturing a trace crashes ttnn\'s mock. Check trace=True on device="emulator".')
        return open_mock(options.arch, options.mesh or (1, 1), options.needs_fabric)


class SimulatorBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.runtime.simulator import open_simulator

        return open_simulator(options)


class TtnnBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.runtime.card import open_card

        return open_card(options)


def _let_go(runners: weakref.WeakSet[ProgramRunner], store: Store) -> None:
    device = store.device
    if device.is_stuck():
        return  # closing would wait for ever
    with device.claimed():
        try:
            for runner in list(runners):
                runner.close()
            store.clear()
        finally:
            device.close()


class ProgramRunner(Runner):
    def __init__(self, program: Program, store: Store, options: Options) -> None:
        self.program = traceable(program) if options.trace else program
        self._store = store
        self._device = store.device
        self._timeout = options.timeout
        self._formats = options.formats
        self._executor: Executor | None = Executor(self.program, store)
        self._replayer = Replayer(self._executor) if options.trace else None
        self._prepares = any(FUNCTIONS[call.function].prepares for call in program.calls)
        self._launches: int | None = None

    def __call__(self, inputs: Sequence[torch.Tensor], observer: Observer | None = None) -> list[torch.Tensor]:
        if observer is not None and not self._device.gives_numbers:
            raise DeviceError('The mock gives no numbers to compare. Use device="emulator".')
        return self.run(inputs, _hook_for(observer) if observer else None)

    def run(self, inputs: Sequence[torch.Tensor], hook: Hook | None = None) -> list[torch.Tensor]:
        """With a `hook`, which sees every step, no trace is used."""
        with self._device.claimed():
            executor = self._open_executor()
            inputs = [tensor.detach() if getattr(tensor, "requires_grad", False) else tensor for tensor in inputs]
            if self._store.is_torn:
                raise DeviceError(f"An earlier call failed part-way. {_NEEDS_RESET}")
            if self.program.guard.limits:
                each(check_guard, self.program.guard, inputs)
            if self._replayer is not None and hook is None and self._store.watcher is None:
                return self._guarded(executor, self._replayer, inputs, None)
            return self._counted(executor, inputs, hook)

    def report(self) -> dict[str, Any]:
        figures = {"arch": self._device.arch, "precision": dict(self._formats), **report.figures(self.program)}
        figures["unconfirmed"] = ledger.unconfirmed(self.program, self._device.arch, self._device.ttnn_version)
        if self._device.launch_count() is not None:
            figures["launches"] = self._launches if self._launches is not None else self._count_launches()
        figures["roofline"] = roofline.estimate(self.program, target_of(self._device.arch), self._launches)
        return figures

    def listing(self) -> str:
        return format_program(self.program)

    def close(self) -> None:
        if self._executor is not None and not self._device.is_stuck():
            with self._device.claimed():
                if self._replayer is not None:
                    self._replayer.close()
                self._executor.close()
                self._executor = self._replayer = None

    def _open_executor(self) -> Executor:
        if self._executor is None:
            raise DeviceError("The session is closed. Open another with tico.load().")
        return self._executor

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

    def _count_launches(self) -> int:
        """Run on zeros until a warm run has been counted, leaving the state as it is."""
        with self._device.claimed():
            is_warm = self._open_executor().is_warm
            executor = Executor(replace(self.program, outputs=[]), self._store, blind=True)
            executor.is_warm = is_warm
            with self._store.restoring():
                while self._launches is None:
                    self._counted(executor, [], None)
        return self._launches


def _hook_for(observer: Observer) -> Hook:
    """Show each Graph value once, from the first tensor that holds it."""
    seen = set()

    def hook(step: Step, read: Read) -> None:
        for tensor in () if isinstance(step, Download) else step.results:
            value = tensor.value
            if value is not None and value.node is not None and value not in seen:
                seen.add(value)
                observer(value, read(tensor).to(value.dtype.to_torch()).reshape(value.static_shape))

    return hook
