"""Checks a Program's Guard against the inputs of a run."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tico import kernels
from tico.errors import InputError
from tico.ir import Value
from tico.program.listing import format_source
from tico.program.steps import Guard, Limit

_INT32 = torch.iinfo(torch.int32)


def check_guard(guard: Guard, inputs: Sequence[torch.Tensor]) -> None:
    if not guard.limits or any(tensor.is_meta for tensor in inputs):
        return
    tensors = dict(zip(guard.inputs, inputs))

    def tensor(x: Value) -> torch.Tensor:
        return tensors[x] if x.data is None else x.data.tensor()

    for node in guard.nodes:
        tensors.update(zip(node.outputs, kernels.run_node(node, [tensor(x) for x in node.inputs])))
    for limit in guard.limits:
        if complaint := _complaint(limit, tensor(limit.value)):
            source = limit.node.source
            place = f"\n  at {format_source(source)}  {source.text}".rstrip() if source.file else ""
            raise InputError(complaint + place)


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
