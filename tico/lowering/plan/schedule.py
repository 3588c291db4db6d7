"""The order of a Program's steps: nothing unused, uploads first and downloads last, as a trace needs."""

from __future__ import annotations

from tico.program.calls import written_operand
from tico.program.steps import Call, Download, Program, Step, Tensor, Upload


def final_downloads(program: Program) -> list[Download]:
    """The downloads that no step reads."""
    read = {tensor for step in program.steps for tensor in step.operands}
    return [step for step in program.steps if isinstance(step, Download) and step.result not in read]


def drop_unused(program: Program) -> None:
    """Remove the steps and weights that neither an output nor a state needs."""
    needed: set[Tensor] = set(program.outputs)
    kept: list[Step] = []
    for step in reversed(program.steps):
        has_effect = not step.results or (isinstance(step, Call) and written_operand(step) is not None)
        if has_effect or not needed.isdisjoint(step.results):
            needed.update(step.operands)
            kept.append(step)
    program.steps = kept[::-1]
    program.weights = [weight for weight in program.weights if weight.tensor in needed]


def move_transfers_to_the_ends(program: Program) -> None:
    inputs = set(program.inputs)
    first = [step for step in program.steps if isinstance(step, Upload) and step.host in inputs]
    last = final_downloads(program)
    moved = {*first, *last}
    program.steps = [*first, *(step for step in program.steps if step not in moved), *last]
