"""A few calls of a large Program, as a Program that the simulator runs in seconds."""

from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.program.specs import DRAM, L1, Memory
from tico.program.steps import DeviceTensor, HostTensor, Program, Release, Upload, Weight, map_tensors


def _with_their_makers(program, wanted):
    """An upload cannot give a tensor the shards that ttnn picked or the padding that a call left, so its maker runs.

    A convolution makes its own shards. One that is needed only for those is changed to take its image from DRAM.
    """
    makers = {result: call for call in program.calls for result in call.results}
    needed, pending, wanted = set(), list(wanted), set(wanted)
    while pending:
        needed.add(call := pending.pop())
        if call in wanted or call.function != "ttnn.conv2d":
            special = (x for x in call.operands if not x.memory.is_interleaved or x.spec.fill not in (None, 0))
            pending += [makers[x] for x in special if x in makers and makers[x] not in needed]
    return needed


def excerpt(program, inputs, wanted, arch):
    """The `wanted` calls. What the other calls would have given them comes from a run on the emulator, as weights."""
    needed = _with_their_makers(program, list(wanted))
    made = {result for call in needed for result in call.results}
    given = {}

    def note_operands(call, read, run):
        if call in needed:
            given.update({x: read(x) for x in call.operands if x not in made and x not in given})
        run()

    if needed:
        store = Store(Emulator(arch))
        store.watcher = note_operands
        Executor(program, store)(inputs)
    in_dram = {x: DeviceTensor(x.spec.like(memory=DRAM)) for x in given if x.memory is Memory.PICKED}
    for call in needed:
        call.kwargs = map_tensors(call.kwargs, lambda x: in_dram.get(x, x))
    given = {in_dram.get(x, x): data for x, data in given.items()}
    # Only L1 is short of room, and a tensor in DRAM may be a view of one that the excerpt reads again.
    uploaded = {x: given.pop(x) for x in list(given) if x.memory is L1}
    steps = []
    for step in program.steps:
        steps += [Upload(_constant(uploaded[x]), x) for x in step.results if x in uploaded]
        if step in needed or (
            isinstance(step, Release) and step.tensor in {*made, *uploaded} and step.tensor.memory is not DRAM
        ):
            steps.append(step)
    return Program(steps=steps, weights=[Weight(x, place, data.clone) for place, (x, data) in enumerate(given.items())])


def _constant(data):
    return HostTensor(tuple(data.shape), str(data.dtype).removeprefix("torch."), constant=data.clone)
