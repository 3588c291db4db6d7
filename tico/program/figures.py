"""What a Program costs, counted without running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tico.program.buffers import Buffers, stays_in_place
from tico.program.calls import FUNCTIONS
from tico.program.listing import format_source
from tico.program.specs import Spec
from tico.program.steps import Branch, Call, DeviceTensor, Download, Loop, Program, Release, Upload


def figures_of(program: Program) -> dict[str, Any]:
    """Both sides of a branch count, and one step of a loop."""
    programs, calls = list(program.programs()), program.all_calls
    weights = {(weight.key, weight.tensor.spec) for each in programs for weight in each.weights}
    return {
        "host_ops": host_ops(program),
        "calls": len(calls),
        "transfers": sum(isinstance(step, (Upload, Download)) for each in programs for step in each.steps),
        "layout_changes": sum(FUNCTIONS[call.function].changes_layout for call in calls),
        "weight_bytes": sum(spec.nbytes for _, spec in weights),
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
    buffers = Buffers(filter(stays_in_place, program.calls))
    live: Counter[DeviceTensor] = Counter()
    total, totals = 0, []
    for step in program.steps:
        if isinstance(step, Call) and stays_in_place(step):
            owner = buffers.owner(step.results[0])
            live[owner] += bool(live[owner])  # a weight or a state has no count
        elif isinstance(step, (Call, Upload, Branch, Loop)):
            live.update(step.results)
            total += sum(size(result.spec) for result in step.results)
        elif isinstance(step, Release) and live[owner := buffers.owner(step.tensor)]:
            live[owner] = 0 if step.force else live[owner] - 1
            total -= 0 if live[owner] else size(owner.spec)
        nested = step.programs.values() if isinstance(step, Branch | Loop) else ()
        totals.append(total + max((held for each in nested for held in activation_bytes(each, size)), default=0))
    return totals
