"""What ttnn's own graph capture says of each call of a Program on the mock."""

import re
from contextlib import closing
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch

import tico
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.devices.ttnn.execution.transfers import blank
from tico.lowering import lower
from tico.program.calls.table import buffer_bytes
from tico.program.listing import format_call, format_type
from tico.program.specs import Memory
from tico.program.steps import map_tensors
from tico.runtime.circle_model import open_model
from tico.runtime.inputs import graph_for, sizes_of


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


def _allocated(device, x):
    dtype, layout, memory = device.resolve([x.dtype, x.layout, x.memory])
    return device.ttnn.allocate_tensor_on_device(device.ttnn.Shape(x.shape), dtype, layout, device.handle, memory)


def captured(device, call):
    """Only a capture that dispatches nothing shows every kind of buffer. `call` has interleaved operands."""
    ttnn = device.ttnn
    function, *arguments = device.bind(call)
    args, kwargs = map_tensors(arguments, partial(_allocated, device))
    ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NO_DISPATCH)
    try:
        function(*args, **kwargs)
    finally:
        nodes = ttnn.graph.end_graph_capture()
    return _launch(nodes)


def declared_bytes(call):
    return buffer_bytes(call) if all(x.memory.is_interleaved for x in call.operands) else None


def with_any_sizes(module, shapes):
    """One export for every batch, and for tokens every length. A second input is a mask."""
    varying = 2 if len(shapes[0]) == 3 else 1
    sizes = dict(enumerate(torch.export.Dim(name, max=2048) for name in ("batch", "length")[:varying]))
    inputs = [torch.zeros(*(2, 40)[:varying], *shape[varying:]) for shape in shapes]
    inputs[1:] = [mask == 0 for mask in inputs[1:]]
    return open_model(tico.convert(module, tuple(inputs), dynamic_shapes=(sizes,) * len(inputs)))


def lowered_for(model, shapes, settings):
    inputs = [
        torch.empty(shape, dtype=x.dtype.to_torch(), device="meta") for x, shape in zip(model.main.graph.inputs, shapes)
    ]
    return lower(graph_for(model.main, sizes_of(model.main, inputs)), settings)


def run_on_the_mock(program, device):
    """A Launch for each call that declares its buffers. The mock keeps no numbers, so none are made or uploaded."""

    def uploader():
        return lambda weight, data: uploaded(data, weight.tensor.spec)

    def uploaded(data, spec):
        return upload(blank(spec), spec) if spec.memory is Memory.HOST else _allocated(device, spec)

    upload = device.upload
    with device.claimed(), patch.object(device, "weight_uploader", uploader), patch.object(device, "upload", uploaded):
        with closing(Executor(program, Store(device), blind=True)) as executor:
            executor([])
        declaring = {call: format_call(call, format_type) for call in program.calls if declared_bytes(call)}
        launches = {text: captured(device, call) for text, call in {b: a for a, b in declaring.items()}.items()}
    return {call: launches[text] for call, text in declaring.items()}
