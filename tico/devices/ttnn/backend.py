"""The Backend of the devices that run a Program: `emulator`, `mock`, `simulator` and `ttnn`."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from tico.devices.backend import Backend, Options
from tico.devices.ttnn.chips import ttnn_versions
from tico.devices.ttnn.device import Device, warn
from tico.devices.ttnn.execution.failures import CallRefused
from tico.devices.ttnn.execution.mesh_runner import MeshRunner
from tico.devices.ttnn.execution.runner import NEEDS_RESET, ProgramRunner
from tico.devices.ttnn.execution.store import Store, Watcher
from tico.errors import DeviceError, TicoError
from tico.ir import Data, Graph, Model
from tico.ir.digits import float32_state
from tico.lowering.mesh import MeshProgram, lower_for_mesh
from tico.lowering.select.refusals import Refusals
from tico.program.figures import host_lines, listed
from tico.program.steps import Program


class _Plans:
    """The Programs for one Graph. Each after the first does without something that ttnn refused."""

    def __init__(
        self, graph: Graph, options: Options, state: Mapping[str, Data], announce: Callable[[Program], None]
    ) -> None:
        self._graph, self._options, self._state, self._announce = graph, options, state, announce
        self._refusals = Refusals()
        self._is_placed = False

    def lowered(self) -> MeshProgram:
        lowered = lower_for_mesh(self._graph.copy(), self._options, self._state, self._refusals)
        self._is_placed = lowered.program.is_placed
        self._announce(lowered.program)
        return lowered

    def after(self, error: CallRefused) -> Program | None:
        if self._is_placed:
            self._options = replace(self._options, optimize=False)
            warn(f"ttnn refused the optimized plan, so the model runs with the plain one, which is slower. {error}")
        elif not (self._options.fallback and self._refusals.add(error.call, error.reason)):
            return None
        return self.lowered().program


class ProgramBackend(Backend):
    def __init__(self, model: Model, options: Options) -> None:
        self.device = self.open_device(options)
        optimize = options.optimize and self.device.ttnn_version not in ttnn_versions.OLD
        options = replace(options, arch=self.device.arch, float32_state=float32_state(model), optimize=optimize)
        super().__init__(model, options)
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
        runner = self._runner(graph, self.options)
        backend, unaligned = weakref.proxy(self), replace(self.options, assumes_alignment=False)
        runner.prepare_unaligned = lambda: backend._runner(graph, unaligned)
        return runner

    def _runner(self, graph: Graph, options: Options) -> ProgramRunner:
        plans = _Plans(graph, options, self.model.state, self._announce)
        lowered = plans.lowered()
        with self.device.claimed():
            if self.options.chips > 1:
                runner: ProgramRunner = MeshRunner(lowered, self._store, self.options, plans.after)
            else:
                runner = ProgramRunner(lowered.program, self._store, self.options, plans.after)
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
                error.args = ("\n".join([*map(str, error.args), NEEDS_RESET]),)

    def reset(self) -> None:
        with self.device.claimed():
            self._store.reset()

    def close(self) -> None:
        self._let_go()

    def _announce(self, program: Program) -> None:
        counts = host_lines(program)
        listing = listed(counts)
        if counts and not self.options.fallback:
            raise DeviceError(f"These operators need the host, which fallback=False forbids:{listing}")
        if not self._announced.issuperset(counts):
            self._announced.update(counts)
            warn(f"These operators run on the host, not on the device:{listing}")


class EmulatorBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.devices.ttnn.emulator import Emulator
        from tico.devices.ttnn.emulator.mesh import MeshEmulator

        arch = options.target.arch
        return Emulator(arch) if options.chips == 1 else MeshEmulator(arch, options.chips)


class MockBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.devices.ttnn.chips.mock import open_mock

        if options.trace:
            raise DeviceError('Capturing a trace crashes ttnn\'s mock. Check trace=True on device="emulator".')
        return open_mock(options.arch, options.mesh or (1, 1), options.needs_fabric)


class SimulatorBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.devices.ttnn.chips.simulator import open_simulator

        return open_simulator(options)


class TtnnBackend(ProgramBackend):
    def open_device(self, options: Options) -> Device:
        from tico.devices.ttnn.chips.card import open_card

        return open_card(options)


def _let_go(runners: weakref.WeakSet[ProgramRunner], store: Store) -> None:
    device = store.device
    if device.is_inherited or device.is_stuck():
        return  # closing would take it from the parent process, or wait for ever
    with device.claimed():
        try:
            for runner in list(runners):
                runner.close()
            store.clear()
        finally:
            device.close()
