"""The memory plan: a call writes into an operand that dies there, and each tensor is released after its last use."""

from __future__ import annotations

from collections import Counter

from tico.program.buffers import Buffers
from tico.program.calls import FUNCTIONS
from tico.program.steps import Call, DeviceTensor, Loop, Program, Release, Step, Yield


def plan_memory(program: Program) -> None:
    """Give calls their destinations, and insert the releases."""
    last_use = {x: step for step in program.steps for x in (*step.operands, *step.results)}
    kept = {weight.tensor for weight in program.weights} | {state.tensor for state in program.states}
    kept.update(program.arguments)
    buffers = Buffers()
    live: Counter[DeviceTensor] = Counter()  # for each buffer, how many of its tensors are still to be read

    def is_alone(x: DeviceTensor) -> bool:
        return live[buffers.owner(x)] == 1 and buffers.owner(x) not in kept

    planned: list[Step] = []
    for step in program.steps:
        tensors = [x for x in dict.fromkeys((*step.operands, *step.results)) if isinstance(x, DeviceTensor)]
        dying = [x for x in tensors if last_use[x] is step and x not in kept]
        if isinstance(step, Call):
            _choose_destination(step, list(filter(is_alone, dying)))
            buffers.add(step)
        live.update(buffers.owner(x) for x in step.results if isinstance(x, DeviceTensor))
        planned.append(step)
        for x in dying:
            # A tensor that may share its buffer is only dropped, which frees the buffer if it turns out not to.
            is_handed_on = isinstance(step, Loop | Yield)
            planned.append(Release(x, is_alone(x) and not is_handed_on, step.source))
            live[buffers.owner(x)] -= 1
    program.steps = planned


def _choose_destination(call: Call, free: list[DeviceTensor]) -> None:
    function = FUNCTIONS[call.function]
    if function.elementwise and function.out and function.out not in call.kwargs:
        destination = next((x for x in free if x.spec == call.results[0].spec), None)
        if destination is not None:
            call.kwargs[function.out] = destination
            call.kwargs.pop("memory_config", None)
