"""What a Program costs, counted without running it."""

from __future__ import annotations

from typing import Any

from tico.lowering.calls import shared_operand
from tico.lowering.listing import format_source
from tico.lowering.program import Call, DeviceTensor, Download, Program, Release, Upload

_LAYOUT_CHANGES = ("ttnn.to_layout", "ttnn.to_memory_config")


def figures(program: Program) -> dict[str, Any]:
    return {
        "host_ops": host_ops(program),
        "calls": len(program.calls),
        "transfers": sum(isinstance(step, (Upload, Download)) for step in program.steps),
        "layout_changes": sum(call.function in _LAYOUT_CHANGES for call in program.calls),
        "weight_bytes": sum(weight.tensor.spec.nbytes for weight in program.weights),
        "state_bytes": sum(state.tensor.spec.nbytes for state in program.states),
        "peak_activation_bytes": max(activation_bytes(program), default=0),
    }


def host_ops(program: Program) -> list[dict[str, str]]:
    return [
        {"operator": step.operator, "source": format_source(step.source), "reason": step.reason}
        for step in program.host_steps
    ]


def activation_bytes(program: Program) -> list[int]:
    """After each step, the bytes that activations hold. What ttnn allocates inside a call is not among them."""
    owners: dict[DeviceTensor, DeviceTensor] = {}
    live: set[DeviceTensor] = set()
    total, totals = 0, []
    for step in program.steps:
        if isinstance(step, Call) and (shared := shared_operand(step)) is not None:
            owners[step.results[0]] = owners.get(shared, shared)
        elif isinstance(step, (Call, Upload)):
            live.update(step.results)
            total += sum(result.spec.nbytes for result in step.results)
        elif isinstance(step, Release) and step.force and (owner := owners.get(step.tensor, step.tensor)) in live:
            live.remove(owner)
            total -= owner.spec.nbytes
        totals.append(total)
    return totals
