"""Two outside measures of a memory plan: the least that its schedule allows, and what ttnn's allocator says."""

import math
from itertools import accumulate

from tico.program.calls import shared_operand
from tico.program.figures import activation_bytes
from tico.program.specs import DRAM, TILE, TILE_SIZE, round_up
from tico.program.steps import Call, DeviceTensor, Release

DRAM_ALIGNMENT = {"wormhole": 32, "blackhole": 64}


def largest_live_set(program):
    """The bytes of the activations that exist at once, if each lasted just from its making to its last reading."""
    buffers, spans = {}, {}
    steps = [step for step in program.steps if not isinstance(step, Release)]
    for index, step in enumerate(steps):
        shared = shared_operand(step) if isinstance(step, Call) else None
        for result in step.results:
            if shared is not None and shared.memory is result.memory:
                buffers[result] = buffers.get(shared)
            elif isinstance(result, DeviceTensor):
                buffers[result], spans[result] = result, [index, index]
        for buffer in filter(None, map(buffers.get, step.operands)):
            spans[buffer][1] = index
    changes = [0] * (len(steps) + 1)
    for buffer, (first, last) in spans.items():
        changes[first] += buffer.spec.nbytes
        changes[last + 1] -= buffer.spec.nbytes
    return max(accumulate(changes))


def disagreements(runner, mock, inputs):
    """The steps of a warm run after which the plan and the allocator differ on DRAM, and by how many bytes a bank."""

    def view():
        return mock.ttnn.get_memory_view(mock.handle, mock.ttnn.BufferType.DRAM)

    banks, before = view().num_banks, view().total_bytes_allocated_per_bank

    def bytes_a_bank(spec):
        """Pages, which are tiles or rows, are dealt out to the banks in turn."""
        elements = math.prod(spec.padded_shape)
        pages = elements // (TILE_SIZE**2 if spec.layout is TILE else spec.padded_shape[-1])
        page = round_up(spec.nbytes // pages, DRAM_ALIGNMENT[mock.arch])
        return math.ceil(pages / banks) * page if spec.memory is DRAM else 0

    allocated = []
    runner.run(inputs, lambda step, read: allocated.append(view().total_bytes_allocated_per_bank - before))
    planned = activation_bytes(runner.program, bytes_a_bank)
    return [(step, have - want) for step, have, want in zip(runner.program.steps, allocated, planned) if have != want]
