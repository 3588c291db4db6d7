"""Comparing every intermediate value: once as it comes, and once computed from PyTorch's own values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import isnan
from typing import Any

from torch import Tensor

from tico.comparison.compare import Comparison, Tolerance, compare
from tico.devices.ttnn.execution import transfers
from tico.devices.ttnn.execution.runner import ProgramRunner
from tico.ir import Model, Value
from tico.kernels import run_node
from tico.program.listing import format_step, format_type
from tico.program.steps import Call, DeviceTensor, Download, HostStep, Step
from tico.runtime.inputs import sizes_of
from tico.runtime.loaded import LoadedModel
from tico.verification.reference import Tensors, counterpart
from tico.verification.report import Layer

Visit = Callable[[Value, Tensor, Sequence[Step]], Tensor | None]
"""Sees a value and the steps that made it from those seen before. What it returns takes the value's place."""
Walk = Callable[[Callable[[Value], bool], Visit], None]
"""Runs a model from its first state, and visits the values that the first argument wants."""

_FORMATTING = ("ttnn.to_layout", "ttnn.to_memory_config", "ttnn.typecast", "ttnn.reshape")


def walk_graph(
    model: Model, inputs: Sequence[Tensor], call: int, wanted: Callable[[Value], bool], visit: Visit
) -> None:
    """On cpu. `call` counts the calls that come before the visited one."""
    graph = model.main.graph.copy(sizes_of(model.main, inputs))
    last_reader = {value: node for node in (*graph.nodes, graph.end) for value in node.inputs}
    state = {name: data.tensor() for name, data in model.state.items()}
    for turn in range(call + 1):
        held = dict(zip(graph.inputs, inputs)) | {value: state[name] for name, value in graph.state_before.items()}
        held |= {value: value.data.tensor() for value in graph.constants() if value.data}
        for node in graph.nodes:
            for value, tensor in zip(node.outputs, run_node(node, [held[x] for x in node.inputs])):
                instead = visit(value, tensor, ()) if turn == call and wanted(value) else None
                held[value] = tensor if instead is None else instead
            for value in {x for x in node.inputs if last_reader[x] is node}:
                del held[value]
        state |= {name: held[value] for name, value in graph.state_after.items()}


def _walk_program(
    loaded: LoadedModel, inputs: Sequence[Tensor], call: int, wanted: Callable[[Value], bool], visit: Visit
) -> None:
    """On a ttnn device."""
    loaded.reset()
    for _ in range(call):
        loaded.run(loaded.model.main, inputs)
    runner = loaded.latest_runner()
    assert isinstance(runner, ProgramRunner)
    executor = runner.open_executor()
    device, seen = executor.device, set()
    makers: dict[Any, tuple[Step, ...]] = {}

    def put(tensor: Any, numbers: Tensor) -> None:
        if not isinstance(tensor, DeviceTensor):
            slots[executor.slot[tensor]] = numbers.reshape(tensor.shape)
        # An upload has zeros in its padding, and the real ttnn cannot be told the sharding that it picked itself.
        elif tensor.spec.fill in (None, 0) and (tensor.memory.is_interleaved or device.uploads_shards):
            data = transfers.to_device(numbers, tensor.spec, "A value of PyTorch's")
            slots[executor.slot[tensor]] = device.upload(data, tensor.spec)

    def hook(step: Step, read: Callable[[Any], Tensor]) -> None:
        steps = (*dict.fromkeys(maker for operand in step.operands for maker in makers.get(operand, ())), step)
        for tensor in step.results:
            value = tensor.value
            if value in seen:
                continue
            if isinstance(step, Download) or value is None or value.node is None or not wanted(value):
                makers[tensor] = steps
                continue
            seen.add(value)
            instead = visit(value, read(tensor).to(value.dtype.to_torch()).reshape(value.static_shape), steps)
            if instead is not None:
                put(tensor, instead)

    with device.claimed():
        slots = executor.start(inputs)
        try:
            executor.run(executor.plan, slots, hook)
        finally:
            slots.clear()


def _walker(loaded: LoadedModel, inputs: Sequence[Tensor], call: int) -> Walk:
    if not loaded.capabilities.runs_programs:
        return partial(walk_graph, loaded.model, inputs, call)
    return partial(_walk_program, loaded, inputs, call)


def _described(steps: Sequence[Step]) -> tuple[str, ...]:
    calls = [step for step in steps if isinstance(step, Call | HostStep)]
    computing = [step for step in calls if getattr(step, "function", "") not in _FORMATTING]
    return tuple(format_step(step, lambda tensor: f"<{format_type(tensor)}>") for step in computing or calls)


def _layers(walk: Walk, tensors: Tensors, tolerance: Tolerance) -> list[Layer]:
    layers: list[Layer] = []
    isolated: list[Comparison] = []

    def compared(value: Value, tensor: Tensor) -> tuple[Comparison, Tensor]:
        expected = counterpart(value, tensors)
        assert value.origin and expected is not None
        return compare(value.origin.node, tensor, expected, tolerance), expected

    def as_it_comes(value: Value, tensor: Tensor, steps: Sequence[Step]) -> None:
        assert value.node
        result = compared(value, tensor)[0]
        layers.append(Layer(value.node.op.name, value.node.source, _described(steps), result, result))

    def put_right(value: Value, tensor: Tensor, steps: Sequence[Step]) -> Tensor:
        result, expected = compared(value, tensor)
        isolated.append(result)
        return expected

    for visit in (as_it_comes, put_right):
        walk(lambda value: counterpart(value, tensors) is not None, visit)
    return [replace(layer, isolated=result) for layer, result in zip(layers, isolated, strict=True)]


def compare_layers(
    loaded: LoadedModel, inputs: Sequence[Tensor], calls: Sequence[Tensors], tolerance: Tolerance
) -> list[Layer]:
    """In the order in which they are computed, for the first of the calls in which one is off, or else the last."""
    for call, tensors in enumerate(calls):
        layers = _layers(_walker(loaded, inputs, call), tensors, tolerance)
        if first_wrong(layers):
            break
    return layers


def first_wrong(layers: Sequence[Layer]) -> Layer | None:
    """The first that is wrong by itself. Where errors only add up, the one that had added most when they showed."""
    if wrong := next((layer for layer in layers if layer.is_wrong), None):
        return wrong
    end = next((place for place, layer in enumerate(layers) if not layer.accumulated.passed), None)
    if end is None:
        return None
    if isnan(layers[end].accumulated.rel_l2):  # a NaN starts where it shows
        return layers[end]
    return max(layers[: end + 1], key=lambda layer: layer.isolated.rel_l2)
