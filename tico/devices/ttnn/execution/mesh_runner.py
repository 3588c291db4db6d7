"""The Runner of a mesh: it deals the rows of a batch out to the chips, and puts their results together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tico.devices.backend import Observer, Options
from tico.devices.ttnn.execution.executor import Hook
from tico.devices.ttnn.execution.runner import ProgramRunner, Replan
from tico.devices.ttnn.execution.store import Store
from tico.errors import DeviceError
from tico.lowering.mesh import MeshProgram
from tico.lowering.mesh.axes import Split
from tico.program.calls import FUNCTIONS
from tico.program.per_chip import Shards, on_chip


class MeshRunner(ProgramRunner):
    def __init__(self, lowered: MeshProgram, store: Store, options: Options, replan: Replan | None = None) -> None:
        super().__init__(lowered.program, store, options, replan)
        self._lowered = lowered
        self._options = options

    def __call__(self, inputs: Sequence[torch.Tensor], observer: Observer | None = None) -> list[torch.Tensor]:
        if observer is not None:
            raise DeviceError("On a mesh no chip holds a whole intermediate value. Compare layers on one chip.")
        return self.run(inputs)

    def run(self, inputs: Sequence[torch.Tensor], hook: Hook | None = None) -> list[torch.Tensor]:
        batch, chips = self._lowered.batch, self._options.chips
        if batch is None:
            results, widths = enumerate(self.run_program(inputs, hook)), self._lowered.widths
            return [_side_by_side(x, widths[at], chips) if at in widths else on_chip(x, 0) for at, x in results]
        rows = batch.rows_per_chip
        dealt = [x if split is None else _dealt(x, rows, chips) for x, split in zip(inputs, batch.inputs)]
        outputs = zip(self.run_program(dealt, hook), batch.outputs)
        return [on_chip(x, 0) if split is None else _joined(x, split, rows, chips) for x, split in outputs]

    def report(self) -> dict[str, Any]:
        """The figures are those of one chip."""
        lowered, options = self._lowered, self._options
        figures = {**super().report(), "mesh": list(options.mesh or ()), "parallel": options.parallel}
        if lowered.batch is not None:
            return {**figures, "rows_per_chip": lowered.batch.rows_per_chip}
        return {
            **figures,
            "all_reduces": sum(FUNCTIONS[call.function].collective for call in self.program.calls),
            "split_weight_bytes": sum(weight.tensor.spec.nbytes for weight in lowered.split_weights),
        }


def _dealt(x: torch.Tensor, rows: int, chips: int) -> Any:
    """An uneven batch is filled with its last row. Zeros might be no valid input."""
    filled = x.detach()[torch.arange(rows * chips, device="cpu").clamp(max=len(x) - 1)]
    return Shards(list(filled.split(rows)))


def _side_by_side(result: Any, width: int, chips: int) -> torch.Tensor:
    """The last chips have columns of padding."""
    parts = [on_chip(result, chip) for chip in range(chips)]
    return torch.cat([part[..., : max(width - chip * part.shape[-1], 0)] for chip, part in enumerate(parts)], -1)


def _joined(result: Any, split: Split, rows: int, chips: int) -> torch.Tensor:
    parts, local = [on_chip(result, chip) for chip in range(chips)], replace(split, count=rows)
    shape = parts[0].shape
    whole = torch.cat([part.reshape(local.unfolded(shape)) for part in parts], 1)[:, : split.count]
    return whole.reshape(local.resized(shape, split.count)).contiguous()
