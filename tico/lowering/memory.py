"""The memory plan: a call writes into an operand that dies there, and each tensor is released after its last use."""

from __future__ import annotations

from dataclasses import dataclass

from tico.lowering.calls import FUNCTIONS, shared_operand
from tico.lowering.program import Call, DeviceTensor, Program, Release, Step


@dataclass(eq=False)
class _Buffer:
    """What a tensor and all its possible views share."""

    names: int = 0
    """How many of them are live."""
    is_kept: bool = False
    """A weight or a state, which outlives the run."""


def plan_memory(program: Program) -> None:
    """Give calls their destinations, and insert the releases."""
    last_use = {x: step for step in program.steps for x in (*step.operands, *step.results)}
    kept = {weight.tensor for weight in program.weights} | {state.tensor for state in program.states}
    buffers = {x: _Buffer(is_kept=True) for x in kept}
    planned: list[Step] = []
    for step in program.steps:
        tensors = [x for x in dict.fromkeys((*step.operands, *step.results)) if isinstance(x, DeviceTensor)]
        dying = [x for x in tensors if last_use[x] is step and x not in kept]
        shared = None
        if isinstance(step, Call):
            _choose_destination(step, [x for x in dying if x in buffers and _is_alone(buffers[x])])
            shared = shared_operand(step)
        for result in step.results:
            if isinstance(result, DeviceTensor):
                buffers[result] = _Buffer() if shared is None else buffers[shared]
                buffers[result].names += 1
        planned.append(step)
        for x in dying:
            # A name that may share its buffer is only dropped, which frees the buffer if it turns out not to.
            planned.append(Release(x, _is_alone(buffers[x]), step.source))
            buffers[x].names -= 1
    program.steps = planned


def _is_alone(buffer: _Buffer) -> bool:
    return buffer.names == 1 and not buffer.is_kept


def _choose_destination(call: Call, free: list[DeviceTensor]) -> None:
    function = FUNCTIONS[call.function]
    if function.elementwise and function.out and function.out not in call.kwargs:
        destination = next((x for x in free if x.spec == call.results[0].spec), None)
        if destination is not None:
            call.kwargs[function.out] = destination
