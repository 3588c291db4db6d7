"""What a Program costs, counted without running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tico.lowering.calls import shared_operand
from tico.lowering.listing import format_source
from tico.lowering.program import Call, DeviceTensor, Download, Program, Release, Upload
from tico.lowering.specs import Spec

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


def host_lines(program: Program) -> Counter[str]:
    return Counter(
        f"{op['operator']}{' at ' + op['source'] if op['source'] else ''}: {op['reason']}" for op in host_ops(program)
    )


def listed(counts: Counter[str]) -> str:
    return "".join(f"\n  {line}" + (f" ({times} times)" if times > 1 else "") for line, times in counts.items())


def activation_bytes(program: Program, size: Callable[[Spec], int] = lambda spec: spec.nbytes) -> list[int]:
    """After each step, the bytes that activations hold. What ttnn allocates inside a call is not among them."""
    owners: dict[DeviceTensor, DeviceTensor] = {}
    names: Counter[DeviceTensor] = Counter()
    total, totals = 0, []
    for step in program.steps:
        shared = shared_operand(step) if isinstance(step, Call) else None
        # A move to another memory may turn out to be a view, but is counted as the copy that it usually is.
        if isinstance(step, Call) and shared is not None and shared.memory is step.results[0].memory:
            owner = owners[step.results[0]] = owners.get(shared, shared)
            names[owner] += bool(names[owner])  # a weight or a state has no count
        elif isinstance(step, (Call, Upload)):
            names.update(step.results)
            total += sum(size(result.spec) for result in step.results)
        elif isinstance(step, Release) and names[owner := owners.get(step.tensor, step.tensor)]:
            names[owner] = 0 if step.force else names[owner] - 1
            total -= 0 if names[owner] else size(owner.spec)
        totals.append(total)
    return totals
