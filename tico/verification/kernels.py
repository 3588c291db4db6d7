"""Each call of a real device against the emulator, on the operands that the device itself had."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import isnan, nan
from typing import Any

import torch
from torch import Tensor

from tico.comparison.compare import Comparison, Tolerance, compare
from tico.devices.ttnn.backend import ProgramBackend
from tico.devices.ttnn.emulator import Fault, emulated_results, exact_results
from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.execution.executor import Read
from tico.ir import Source
from tico.program.calls import FUNCTIONS
from tico.program.listing import format_call, format_type
from tico.program.per_chip import Shards, on_chip
from tico.program.specs import FLOAT32
from tico.program.steps import Call, DeviceTensor
from tico.runtime.loaded import LoadedModel
from tico.verification.report import Divergence, Kernel, Report

_MARGIN = 4
"""A kernel may always lose this many times what the emulator loses."""
_EXACT, _FLOAT32, _BFLOAT16 = Tolerance(1e-30, 1e-30, -1), Tolerance(0.02, 0.004, -1), Tolerance(0.1, 0.03, -1)


@dataclass(frozen=True)
class CallCheck:
    """The errors are relative L2 distances from the exact result, for the same operands."""

    call: Call
    kernel_error: float
    emulator_error: float
    pcc: float = nan
    failure: str = ""
    """How the kernel differs; empty if it agrees."""


@dataclass
class CallChecker:
    """A watcher of calls, for an Executor's Store."""

    arch: str
    checks: list[CallCheck] = field(default_factory=list)

    def __call__(self, call: Call, read: Read, run: Callable[[], None]) -> None:
        operands: dict[DeviceTensor, Any] = {tensor: read(tensor) for tensor in call.operands}
        run()
        results: list[Any] = [read(tensor) for tensor in call.results]
        chips = range(len(results[0].parts) if isinstance(results[0], Shards) else 1)
        self.checks.append(_worst([self._on_chip(call, operands, on_chip(results, chip), chip) for chip in chips]))

    def _on_chip(self, call: Call, operands: dict[DeviceTensor, Any], results: list[Tensor], chip: int) -> CallCheck:
        if FUNCTIONS[call.function].collective:
            total = torch.stack(operands[call.operands[0]].parts).double().sum(0)
            return _judged(call, results, [total], [rounded(total, call.results[0].dtype)])
        return check_call(call, {x: on_chip(data, chip) for x, data in operands.items()}, results, self.arch)


@contextmanager
def checking_calls(loaded: LoadedModel, wanted: bool = True) -> Iterator[list[CallCheck]]:
    """Check every call that the session makes in the block, if real kernels run them. No trace is used there."""
    if not (wanted and loaded.capabilities.runs_kernels):
        yield []
        return
    backend = loaded.backend
    assert isinstance(backend, ProgramBackend)
    checker = CallChecker(backend.device.arch)
    with backend.watching_calls(checker):
        yield checker.checks


def add_kernels(report: Report, checks: Sequence[CallCheck]) -> None:
    """Put the checks into the report. If it has failed, the first kernel that differs is to blame."""
    report.kernels = [
        Kernel(x.call.function, _typed(x.call), x.call.source or Source(), x.kernel_error, x.emulator_error, x.failure)
        for x in checks
    ]
    first = next((kernel for kernel in report.kernels if kernel.failure), None)
    if first is not None and not report.passed:
        why = "ttnn's kernel: on the same operands, it does not give what the emulator does"
        report.divergence = Divergence(first.function, first.source, (first.call,), "device", first.function, why)


def _typed(call: Call) -> str:
    return format_call(call, lambda tensor: f"<{format_type(tensor)}>")


def as_numbers(tensor: DeviceTensor, data: Tensor) -> Tensor:
    """What a device gave for `tensor`, as the emulator holds it."""
    return (data.float() if tensor.dtype.is_float else data.long()).reshape(tensor.shape)


def check_call(call: Call, operands: Mapping[DeviceTensor, Tensor], results: Sequence[Tensor], arch: str) -> CallCheck:
    numbers = {tensor: as_numbers(tensor, data) for tensor, data in operands.items()}
    try:
        exact, emulated = exact_results(call, numbers), emulated_results(call, numbers, arch)
    except Fault as fault:
        return CallCheck(call, nan, nan, failure=f"its result is undefined: {fault}")
    return _judged(call, results, exact, emulated)


def _judged(call: Call, results: Sequence[Tensor], exact: Sequence[Tensor], emulated: Sequence[Tensor]) -> CallCheck:
    checks = []
    for tensor, result, wanted, expected in zip(call.results, results, exact, emulated, strict=True):
        actual, expected = as_numbers(tensor, result).to(wanted.dtype), expected.to(wanted.dtype)
        if not wanted.is_floating_point():
            wanted = expected  # which may follow from a rounded float
        elif not (agrees := wanted.isfinite() & expected.isfinite()).all():
            # Where the emulator expects a NaN to be lost, or a result to overflow, no value is promised.
            promised = agrees | (wanted == expected) | (wanted.isnan() & expected.isnan())
            actual, wanted, expected = actual[promised], wanted[promised], expected[promised]
        emulator = compare("", expected, wanted, _BFLOAT16)
        kernel = compare("", actual, wanted, _tolerance(call, emulator))
        checks.append(CallCheck(call, kernel.rel_l2, emulator.rel_l2, kernel.pcc, kernel.failure))
    return _worst(checks)


def _tolerance(call: Call, emulator: Comparison) -> Tolerance:
    """Wide enough for the formats in the call, and for operands on which rounding weighs more than it usually does."""
    formats = {tensor.dtype for tensor in (*call.operands, *call.results) if tensor.dtype.is_float}
    usual = _FLOAT32 if formats == {FLOAT32} else _BFLOAT16
    if FUNCTIONS[call.function].exact:
        usual = _EXACT
    assert usual.max_error is not None and usual.rel_l2 is not None
    return Tolerance(
        max(usual.max_error, _MARGIN * emulator.max_rel_error), max(usual.rel_l2, _MARGIN * emulator.rel_l2), -1
    )


def _worst(checks: Sequence[CallCheck]) -> CallCheck:
    return max(checks, key=lambda check: (bool(check.failure), 0 if isnan(check.kernel_error) else check.kernel_error))
