"""What ttnn's own graph capture says of each call of a session on the mock."""

import re
from typing import NamedTuple

import tico
from tico.program.calls.table import buffer_bytes
from tico.program.steps import map_tensors


class Launch(NamedTuple):
    cores: int
    buffer_bytes: int
    """Of circular buffers, on the core that has the most."""
    dram_bytes: int
    """What the call allocates there."""


def _cores(buffer):
    boxes = (map(int, box) for box in re.findall(r"(\d+)-(\d+) - (\d+)-(\d+)", buffer["core_range_set"]))
    return {(x, y) for x0, y0, x1, y1 in boxes for x in range(x0, x1 + 1) for y in range(y0, y1 + 1)}


def _launch(nodes):
    def params(*kinds):
        return [node["params"] for node in nodes if node["node_type"] in kinds]

    held = {}
    for buffer in params("circular_buffer_allocate", "dataflow_buffer_allocate"):
        for core in _cores(buffer):
            held[core] = held.get(core, 0) + int(buffer["size"])
    in_dram = sum(int(buffer["size"]) for buffer in params("buffer_allocate") if buffer["type"] == "DRAM")
    return Launch(len(held), max(held.values(), default=0), in_dram)


def captured(device, call):
    """Only a capture that dispatches nothing shows every kind of buffer. `call` has interleaved operands."""
    ttnn = device.ttnn

    def allocated(x):
        dtype, layout, memory = device.resolve([x.dtype, x.layout, x.memory])
        return ttnn.allocate_tensor_on_device(ttnn.Shape(x.shape), dtype, layout, device.handle, memory)

    function, *arguments = device.bind(call)
    args, kwargs = map_tensors(arguments, allocated)
    ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NO_DISPATCH)
    try:
        function(*args, **kwargs)
    finally:
        nodes = ttnn.graph.end_graph_capture()
    return _launch(nodes)


def declared_bytes(call):
    return buffer_bytes(call) if all(x.memory.is_interleaved for x in call.operands) else None


def run_on_the_mock(module, inputs, **options):
    """The Program, and a Launch for each of its calls that declares its buffers."""
    with tico.load(tico.convert(module, tuple(inputs)), "mock", fallback=False, **options) as session:
        session(*inputs)
        device, program = session._loaded.backend.device, session._loaded.latest_runner().program
        return program, {call: captured(device, call) for call in program.calls if declared_bytes(call)}
