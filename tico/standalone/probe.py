"""Runs a Program call by call, and goes on after each call that is refused or wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from torch import Tensor

from tico.devices.ttnn.device import Device, DeviceLost, reason_of
from tico.devices.ttnn.execution import transfers
from tico.devices.ttnn.execution.executor import Action, Executor, Slots
from tico.devices.ttnn.execution.store import Store
from tico.ir import Source
from tico.program.calls import FUNCTIONS
from tico.program.listing import format_call, format_type
from tico.program.specs import DRAM, Memory
from tico.program.steps import Call, Program
from tico.standalone.cases import (
    Case,
    Problem,
    case_of,
    emulated,
    emulated_case,
    operator_category,
    types_of,
)
from tico.verification.kernels import CallCheck, as_numbers, check_call

_RECOGNISABLE_PCC, _CLEAN_PCC = 0.9, 0.999


class Probe(Executor):
    """`found` hears of each problem. `starting` hears, before each call, of the problem that a crash there would be.

    Calls whose signature is in `skipped` are not made. They, like refused ones, get their results from torch.
    """

    def __init__(
        self,
        program: Program,
        device: Device,
        found: Callable[[Problem], None],
        starting: Callable[[str, Problem], None] = lambda signature, crash: None,
        skipped: Collection[str] = (),
        with_weights: bool = False,
    ) -> None:
        self._found, self._starting, self._skipped, self._with_weights = found, starting, skipped, with_weights
        super().__init__(program, Store(device))

    def _bind_call(self, call: Call) -> Action:
        for tensor in (*call.operands, *call.results):
            self.slot[tensor]  # gives it a slot now, since the call is bound only when it runs
        return lambda slots: self._probe(call, slots)

    def _probe(self, call: Call, slots: Slots) -> None:
        known = call.operands if self.device.gives_numbers else ()
        numbers = {tensor: as_numbers(tensor, self.read(tensor, slots)).clone() for tensor in known}
        expected = emulated(call, numbers) if self.device.gives_numbers else None
        shardings = [
            "" if tensor.memory is Memory.HOST else self.device.sharding(slots[self.slot[tensor]])
            for tensor in dict.fromkeys(call.operands)
        ]

        def problem(kind: str, category: str, reason: str, case: Case) -> Problem:
            for operand, sharding in zip(case.operands, shardings):
                operand.sharding = sharding
            family = operator_category(call.function, FUNCTIONS[call.function].family)
            use = call.source or Source(), types_of(case.operands)
            return Problem(kind, category, call.function, family, reason, case, [use])

        signature = format_call(call, format_type)
        if signature in self._skipped:
            return self._substitute(call, expected, slots)
        case = case_of(call, numbers, self._with_weights)
        self._starting(signature, problem("refused call", "crash", "", case))
        try:
            super()._bind_call(call)(slots)
        except DeviceLost:
            raise
        except Exception as error:
            self._found(problem("refused call", self._category(call, error, slots), reason_of(error), case))
            return self._substitute(call, expected, slots)
        if not expected:
            return
        check = check_call(call, numbers, [self.read(result, slots) for result in call.results], self.device.arch)
        if check.failure:
            case = emulated_case(call, numbers, self._with_weights)
            self._found(problem("wrong result", *_verdict(check), case))
            self._substitute(call, expected, slots)

    def _substitute(self, call: Call, expected: list[Tensor] | None, slots: Slots) -> None:
        for place, result in enumerate(call.results):
            spec = replace(result.spec, memory=DRAM)
            data = transfers.to_device(expected[place], spec, "A result") if expected else transfers.blank(spec)
            slots[self.slot[result]] = self.device.upload(data, spec)

    def _category(self, call: Call, error: Exception, slots: Slots) -> str:
        if not isinstance(error, TypeError):
            return "unsupported case"
        for first, second in combinations(range(len(call.args)), 2):
            args = list(call.args)
            args[first], args[second] = args[second], args[first]
            with suppress(Exception):
                super()._bind_call(replace(call, args=tuple(args)))(slots)
                return "argument order"
        return "argument mismatch"


def _verdict(check: CallCheck) -> tuple[str, str]:
    """The category and the reason."""
    is_noisy = check.call.results[0].dtype.is_float and _RECOGNISABLE_PCC <= check.pcc < _CLEAN_PCC
    figures = f"relative L2 error {check.kernel_error:.3g}, PCC {check.pcc:.5f}"
    return "low PCC" if is_noisy else "wrong answer", f"Against torch on the same operands, {check.failure} ({figures})"
