"""What a model's Programs take of one chip: its DRAM, and its time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tico.devices.ttnn.chips.chip import TRACE_BYTES
from tico.ir import Source
from tico.program.cost.estimate import estimate
from tico.program.figures import activation_bytes, host_ops
from tico.program.precision import lineage
from tico.program.sharding import BANKS, tiles_in_a_bank
from tico.program.specs import TILE_SIZE, Memory, Spec
from tico.program.steps import DeviceTensor, Program, Step
from tico.program.target import Target

RESERVED_BYTES = TRACE_BYTES + (128 << 20)
"""For traces; and for ttnn's firmware and kernels, and what it loses by dealing pages out to the banks."""
_ROOM_FOR_ACTIVATIONS = 2
"""Times their peak. A call has buffers of its own, and freed ones leave holes."""


@dataclass
class Footprint:
    programs: Mapping[str, Program]
    target: Target
    repeats: Mapping[str, int]
    """How many layers a module counts for, by its path."""

    @cached_property
    def weights(self) -> int:
        counts: Counter[tuple[Hashable, Spec]] = Counter()
        for program in (nested for outer in self.programs.values() for nested in outer.programs()):
            times = self._times_of_tensors(program)
            counts |= {(weight.key, weight.tensor.spec): times.get(weight.tensor, 1) for weight in program.weights}
        return sum(_of_weight(spec) * count for (_, spec), count in counts.items())

    @cached_property
    def state(self) -> int:
        sizes: dict[str, int] = {}
        for program in self.programs.values():
            times = self._times_of_tensors(program)
            sizes |= {state.name: state.tensor.spec.nbytes * times.get(state.tensor, 1) for state in program.states}
        return sum(sizes.values())

    @cached_property
    def activations(self) -> int:
        peaks = (count for program in self.programs.values() for count in activation_bytes(program, _in_dram))
        return _ROOM_FOR_ACTIVATIONS * max(peaks, default=0)

    @property
    def spare(self) -> int:
        """The bytes that are left. Below 0, it does not fit."""
        return self.target.dram_bytes - RESERVED_BYTES - self.weights - self.state - self.activations

    def seconds(self, name: str, **context: int) -> float:
        program = self.programs[name]
        rows = estimate(program, self.target, **context)["calls"]
        return math.fsum(row["seconds"] * self._times(call) for call, row in zip(program.all_calls, rows, strict=True))

    def host_ops(self) -> list[dict[str, Any]]:
        """Each once, with the most times that a Program runs it."""
        counts: Counter[tuple[tuple[str, str], ...]] = Counter()
        for program in self.programs.values():
            own: Counter[tuple[tuple[str, str], ...]] = Counter()
            for step, op in zip(program.host_steps, host_ops(program)):
                own[tuple(op.items())] += self._times(step)
            counts |= own
        return [dict(op, count=count) for op, count in counts.items()]

    def _times(self, step: Step) -> int:
        return times_of(step.source, self.repeats)

    def _times_of_tensors(self, program: Program) -> dict[DeviceTensor, int]:
        """A tensor belongs to the layer that reads it first."""
        return {x: self._times(call) for call in reversed(program.calls) for x in call.operands}


def times_of(source: Source | None, repeats: Mapping[str, int]) -> int:
    paths = lineage(source.module) if source else ()
    return next((repeats[path] for path in paths if path in repeats), 1)


def _of_weight(spec: Spec) -> int:
    """Every bank holds as much as the fullest."""
    if spec.memory is not Memory.BANKED:
        return spec.nbytes
    return spec.nbytes * BANKS * tiles_in_a_bank(spec) * TILE_SIZE // spec.padded_shape[-1]


def _in_dram(spec: Spec) -> int:
    return 0 if spec.memory in (Memory.L1, Memory.SHARDED) else spec.nbytes
