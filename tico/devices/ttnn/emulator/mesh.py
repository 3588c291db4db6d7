"""Several emulated chips. Each has its own tensors and makes every call; only a collective reads another's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tico.devices.ttnn.device import Handle
from tico.devices.ttnn.emulator.core import Emulated, Emulator
from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.emulator.table import emulates
from tico.program.per_chip import Shards, each, gathered, on_chip
from tico.program.specs import Spec
from tico.program.steps import Call

# What one chip puts in. The sum follows once all have.
emulates("ttnn.all_reduce")(lambda x: x)


class MeshEmulator(Emulator):
    """Its tensors are Shards. The chips share one queue, so one trace holds the calls of all."""

    overlaps_uploads = False

    def __init__(self, arch: str, chips: int) -> None:
        super().__init__(arch)
        self._chips = range(chips)

    def bind(self, call: Call) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        function, args, kwargs = super().bind(call)

        def on_one_chip(chip: int, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
            return function(*on_chip(list(given), chip), **{key: on_chip(x, chip) for key, x in options.items()})

        def run(*given: Any, **options: Any) -> Any:
            result = gathered([on_one_chip(chip, given, options) for chip in self._chips])
            if call.function == "ttnn.all_reduce":
                self.enqueue(partial(_share_sum, result.parts))
            return result

        return run, args, kwargs

    def upload(self, data: Any, spec: Spec) -> Handle:
        tensor = Shards([self.allocate(spec) for _ in self._chips])
        self.write(data, spec, tensor)
        return tensor

    def write(self, data: Any, spec: Spec, target: Handle) -> None:
        each(super().write, data, spec, target)

    def download(self, tensor: Handle) -> Any:
        return each(super().download, tensor)

    def deallocate(self, tensor: Handle) -> None:
        each(super().deallocate, tensor)


def _share_sum(tensors: list[Emulated]) -> None:
    total = rounded(torch.stack([tensor.read() for tensor in tensors]).sum(0), tensors[0].spec.dtype)
    is_poisoned = any(tensor.buffer.is_poisoned for tensor in tensors)
    for tensor in tensors:
        tensor.write(total, None, is_poisoned)
