"""Checks a Program's Guard against the inputs of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from tico import kernels
from tico.devices.ttnn.device import warn
from tico.errors import InputError
from tico.ir import Node, Source, Value
from tico.program.listing import format_source
from tico.program.steps import Guard, HiddenRows, Limit

_INT32 = torch.iinfo(torch.int32)


def check_guard(guard: Guard, inputs: Sequence[torch.Tensor]) -> None:
    if any(tensor.is_meta for tensor in inputs):
        return
    tensor = _computed(guard.nodes, dict(zip(guard.inputs, inputs)))
    for limit in guard.limits:
        if complaint := _complaint(limit, tensor(limit.value)):
            raise InputError(complaint + _place(limit.node.source))
    if guard.hidden_rows:
        _warn_of_hidden_rows(guard.hidden_rows, inputs)


def _computed(nodes: Sequence[Node], tensors: dict[Value, torch.Tensor]) -> Callable[[Value], torch.Tensor]:
    def tensor(x: Value) -> torch.Tensor:
        return tensors[x] if x.data is None else x.data.tensor()

    for node in nodes:
        tensors.update(zip(node.outputs, kernels.run_node(node, [tensor(x) for x in node.inputs])))
    return tensor


def _place(source: Source) -> str:
    return f"\n  at {format_source(source)}  {source.text}".rstrip() if source.file else ""


def _warn_of_hidden_rows(check: HiddenRows, inputs: Sequence[torch.Tensor]) -> None:
    tensor = _computed(check.graph.nodes, dict(zip(check.graph.inputs, inputs)))
    source = next((source for source, x in zip(check.sources, check.graph.outputs) if tensor(x).any()), None)
    if source is not None:
        warn(
            "A mask hides every key from a query. PyTorch's softmax gives NaN there, and this device gives numbers. "
            "Leave each query a key, or use F.scaled_dot_product_attention, which gives zeros on both." + _place(source)
        )


def _complaint(limit: Limit, numbers: torch.Tensor) -> str | None:
    ranges = [(0, size - 1) for size in limit.sizes] or [(_INT32.min, _INT32.max)]
    for (low, high), column in zip(ranges, numbers.reshape(-1, len(ranges)).unbind(1)):
        for number in map(int, column.aminmax()):
            if low <= number <= high:
                continue
            if limit.sizes:
                return f"These inputs lead to the index {number}, but only 0 to {high} exist."
            return (
                f"These inputs lead to {number}, outside the range of the device's int32 ({low} to {high}). "
                'Keep it within that range, or run on device="cpu".'
            )
    return None
