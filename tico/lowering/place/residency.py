"""Which activations lie in L1, interleaved over all cores.

ttnn allocates tensors from the top of L1 down, and a call's circular buffers from the bottom up. It refuses a call
where the two meet. So this plays its allocator through the Program, and takes each tensor that leaves all calls during
its life their room.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from tico.program.buffers import Buffers
from tico.program.calls import FUNCTIONS, shared_operand
from tico.program.calls.table import buffer_bytes, tile_bytes
from tico.program.cost.streams import tiles_in
from tico.program.specs import BFLOAT8_B, BFLOAT16, DRAM, L1, TILE, Memory, Spec
from tico.program.steps import Call, DeviceTensor, Program, Step
from tico.program.target import Target

_NOT_OURS = 170 << 10
"""Of each core's L1: firmware and kernels, the small region, and a margin for alignment."""
_LONGEST_LIFE = 64
"""In steps. What lives longer, as a mask does, would take room from every layer."""


class _Allocator:
    """Best fit, with addresses counted down from the top."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.spans: dict[DeviceTensor, tuple[int, int]] = {}

    @property
    def room(self) -> int:
        return self.size - max((end for _, end in self.spans.values()), default=0)

    def find(self, size: int) -> tuple[int, int] | None:
        edges = [0, *(edge for span in sorted(self.spans.values()) for edge in span), self.size]
        holes = [(end - start, start) for start, end in zip(edges[::2], edges[1::2]) if end - start >= size]
        return (min(holes)[1], min(holes)[1] + size) if holes else None


def steps_beside_shards(program: Program) -> set[Step]:
    """Those during which a tensor is alive that selection has put into L1, and for which it has planned."""
    crowded: set[Step] = set()
    live: set[DeviceTensor] = set()
    for step in reversed(program.steps):
        tensors = (x for x in (*step.operands, *step.results) if isinstance(x, DeviceTensor))
        live.update(x for x in tensors if x.memory in (Memory.SHARDED, Memory.PICKED, L1))
        if live:
            crowded.add(step)
        live.difference_update(step.results)
    return crowded


def keep_in_l1(program: Program, crowded: set[Step], target: Target) -> dict[Step, int]:
    """Move what fits there. Returns the bytes that are left for each step's buffers."""
    buffers, allocator = Buffers(program.calls), _Allocator(target.l1_bytes - _NOT_OURS)
    needs = [math.inf if step in crowded else _need(step) for step in program.steps]
    last_read: dict[DeviceTensor, int] = {}
    last_use: dict[DeviceTensor, int] = {}  # of any tensor in the buffer, by its owner
    names: dict[DeviceTensor, set[DeviceTensor]] = defaultdict(set)
    for place, step in enumerate(program.steps):
        for x in (x for x in (*step.operands, *step.results) if isinstance(x, DeviceTensor)):
            last_use[buffers.owner(x)] = last_read[x] = place
            names[buffers.owner(x)].add(x)
    pinned = {buffers.owner(x) for call in program.calls for x in _read_from_dram(call)}

    def span_for(x: DeviceTensor, call: Call, place: int) -> tuple[int, int] | None:
        if x in pinned or not _may_move(x.spec) or last_use[x] - place > _LONGEST_LIFE:
            return None
        spent = (y for y in call.operands if y.spec == replace(x.spec, memory=L1) and is_spent(y, place))
        taken = next(spent, None) if FUNCTIONS[call.function].elementwise else None
        span = allocator.spans[buffers.owner(taken)] if taken else allocator.find(_bytes_on_a_core(x.spec, target))
        return span if span and span[1] + max(needs[place : last_use[x] + 1]) <= allocator.size else None

    def is_spent(x: DeviceTensor, place: int) -> bool:
        """Whether the memory planner will have an elementwise call write over it."""
        return [y for y in names[buffers.owner(x)] if last_read[y] >= place] == [x] and last_read[x] == place

    room: dict[Step, int] = {}
    for place, step in enumerate(program.steps):
        if isinstance(step, Call) and step not in crowded and shared_operand(step) is None:
            _allocate(step, allocator, lambda x: span_for(x, step, place))  # noqa: B023
            for x in (x for x in step.results if x in allocator.spans):
                for name in names[x]:
                    name.spec = replace(name.spec, memory=L1)
            if any(x.memory is L1 for x in (*step.operands, *step.results)):
                step.kwargs["memory_config"] = step.results[0].memory
        room[step] = allocator.room
        allocator.spans = {x: span for x, span in allocator.spans.items() if last_use[x] > place}
    return room


def _allocate(call: Call, allocator: _Allocator, span_for: Callable[[DeviceTensor], tuple[int, int] | None]) -> None:
    """All of a call's results, or none: it has one `memory_config`."""
    before = dict(allocator.spans)
    for x in call.results:
        if (span := span_for(x)) is None:
            allocator.spans = before
            return
        allocator.spans[x] = span


def _need(step: Step) -> float:
    """A step whose buffers are not known gets all of L1, and so does a download, which may follow a trace."""
    need = buffer_bytes(step) if isinstance(step, Call) else None
    return math.inf if need is None else need


def _read_from_dram(call: Call) -> list[DeviceTensor]:
    return [call.kwargs[keyword] for keyword in FUNCTIONS[call.function].from_dram if keyword in call.kwargs]


def _may_move(x: Spec) -> bool:
    return x.memory is DRAM and x.layout is TILE and x.dtype in (BFLOAT16, BFLOAT8_B)


def _bytes_on_a_core(x: Spec, target: Target) -> int:
    return math.ceil(tiles_in(x) / math.prod(target.grid)) * tile_bytes(x)
