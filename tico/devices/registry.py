"""The devices that a model can be loaded on, and what each can do. It imports none of them."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

_SAYS_NOTHING = "computes on this machine's CPU, so its time says nothing of a card."


@dataclass(frozen=True)
class Capabilities:
    backend: str
    """The dotted path of its Backend class."""
    gives_numbers: bool = True
    runs_programs: bool = False
    """It runs lowered ttnn calls, so the precision, the chip and the mesh apply. Any other runs the Graph."""
    runs_kernels: bool = False
    """ttnn's own kernels compute its numbers."""
    shows_layers: bool = True
    """Its intermediate values can be read."""
    is_reference: bool = False
    """It runs the file's builtins as they stand, and so says whether the file itself is right."""
    is_card: bool = False
    """It is hardware that other processes may hold, and of which a machine may have several."""
    survives_fork: bool = True
    """A forked child can go on with a session, since all that it holds lies in the process's own memory."""
    timing: str = ""
    """What a user should know about a time that was measured on it."""

    def backend_class(self) -> Any:
        module, _, name = self.backend.rpartition(".")
        return getattr(import_module(module), name)


DEVICES = {
    "cpu": Capabilities("tico.devices.cpu.CpuBackend", is_reference=True),
    "litert": Capabilities("tico.devices.litert.backend.LiteRtBackend", shows_layers=False),
    "emulator": Capabilities(
        "tico.devices.ttnn.backend.EmulatorBackend", runs_programs=True, timing=f"The emulator {_SAYS_NOTHING}"
    ),
    "mock": Capabilities(
        "tico.devices.ttnn.backend.MockBackend",
        gives_numbers=False,
        runs_programs=True,
        survives_fork=False,
        timing="This is host time only: the mock runs no kernel and reads nothing back.",
    ),
    "simulator": Capabilities(
        "tico.devices.ttnn.backend.SimulatorBackend",
        runs_programs=True,
        runs_kernels=True,
        survives_fork=False,
        timing=f"The simulator {_SAYS_NOTHING}",
    ),
    "ttnn": Capabilities(
        "tico.devices.ttnn.backend.TtnnBackend",
        runs_programs=True,
        runs_kernels=True,
        is_card=True,
        survives_fork=False,
    ),
}
