"""The text form of a Program. `%n` is a device tensor, `%wn` a weight, `$n` a host tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from textwrap import indent
from typing import Any

from tico.program.specs import TtnnObject, format_arguments
from tico.program.steps import (
    Branch,
    Call,
    DeviceTensor,
    Download,
    HostStep,
    Loop,
    Program,
    Release,
    Step,
    Tensor,
    Upload,
    Yield,
    map_tensors,
)

Namer = Callable[[Tensor], str]
_COMMENT_COLUMN = 56


def format_source(source: Any) -> str:
    return f"{source.file}:{source.line}" if source and source.file else ""


def format_call(call: Call, name: Namer) -> str:
    """The call as a Python expression, with `name(tensor)` in place of each tensor."""
    args, kwargs = map_tensors((call.args, call.kwargs), lambda tensor: TtnnObject(name(tensor)))
    return f"{call.function}({format_arguments(args, kwargs)})"


def format_step(step: Step, name: Namer) -> str:
    """What the step does, without its results."""
    match step:
        case Call():
            return format_call(step, name)
        case Upload():
            bounds = f", bounds={step.bounds}" if step.bounds else ""
            return f"upload({step.expression(name(step.host))}{bounds})"
        case Download():
            return f"download({name(step.tensor)})"
        case HostStep():
            return f"host.{step.operator}({', '.join(map(name, step.operands))})"
        case Branch() | Loop() | Yield():
            return f"{type(step).__name__.lower()}({', '.join(map(name, step.operands))})"
        case Release():
            return f"ttnn.deallocate({name(step.tensor)}{'' if step.force else ', force=False'})"


def format_type(tensor: Tensor) -> str:
    if isinstance(tensor, DeviceTensor):
        return str(tensor.spec)
    return f"{tensor.dtype}{list(tensor.shape)}"


def format_program(program: Program) -> str:
    names: dict[Tensor, str] = {}
    counts: Counter[str] = Counter()

    def name(tensor: Tensor, prefix: str = "") -> str:
        if tensor not in names:
            prefix = prefix or ("%" if isinstance(tensor, DeviceTensor) else "$")
            names[tensor] = f"{prefix}{counts[prefix]}"
            counts[prefix] += 1
        return names[tensor]

    rows = [(f"{name(x)} = input({x.name!r})", format_type(x)) for x in program.inputs]
    rows += [(f"{name(x)} = argument()", format_type(x)) for x in program.arguments]
    for weight in program.weights:
        rows.append((f"{name(weight.tensor, '%w')} = weight()", format_type(weight.tensor)))
    for state in program.states:
        text = f"{name(state.tensor, '%s')} = state({state.name!r})"
        rows.append((text, format_type(state.tensor)))
    for step in program.steps:
        action = format_step(step, name)
        results = ", ".join(map(name, step.results))
        rows.append((f"{results} = {action}" if results else f"     {action}", _comment(step)))
        for label, nested in step.programs.items() if isinstance(step, Branch | Loop) else ():
            rows.append((f"  {label}:\n{indent(format_program(nested), '    ')}", ""))
    if not any(isinstance(step, Yield) for step in program.steps):
        rows.append((f"return {', '.join(map(name, program.outputs))}", ""))
    return "\n".join(f"{text:<{_COMMENT_COLUMN}} # {comment}" if comment else text for text, comment in rows)


def _comment(step: Step) -> str:
    if isinstance(step, Release):
        return ""
    reason = step.reason if isinstance(step, HostStep) else ""
    parts = [format_source(step.source), *map(format_type, step.results), reason]
    return "  ".join(part for part in parts if part)
