"""A problem, and the single call that shows it. Plain data, which can leave the process that found it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tico.comparison.compare import Tolerance
from tico.devices.ttnn.emulator import Fault, exact_results
from tico.devices.ttnn.emulator.formats import rounded
from tico.ir import Source
from tico.program.specs import Spec, TtnnObject, format_arguments
from tico.program.steps import Call, DeviceTensor, map_tensors

TOLERANCE = Tolerance(max_error=0.1, rel_l2=0.03, min_pcc=0.999)
"""For one call on exact operands. On the simulator most kernels lose under 0.01, and decode attention up to 0.024."""

_FAMILIES = {
    "movement": "tensor manipulation",
    "indexing": "tensor manipulation",
    "matmul": "matmul",
    "elementwise": "elementwise",
    "reduction": "reduction",
}
_BY_NAME = {"conv": "convolution", "pool": "pool", "matmul|fully_connected": "matmul", "softmax": "other"}


def operator_category(name: str, family: str) -> str:
    named = (category for pattern, category in _BY_NAME.items() if re.search(pattern, name.lower()))
    return next(named, _FAMILIES.get(family, "other"))


@dataclass
class Operand:
    name: str
    spec: Spec
    low: float
    high: float
    sharding: str = ""
    """The memory config that it really had, as ttnn's JSON."""
    data: Tensor | None = None
    """The model's own numbers, if the user asked for them."""


@dataclass
class Case:
    """A call whose tensors are Symbols that name its `operands`."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Operand]
    expected: list[Tensor] | None = None

    def __str__(self) -> str:
        return f"{self.function}({format_arguments(self.args, self.kwargs)})"


@dataclass
class Problem:
    kind: str
    """host fallback, refused call or wrong result."""
    category: str
    operator: str
    operator_category: str
    reason: str
    case: Case
    uses: list[tuple[Source, str]] = field(default_factory=list)
    """Each place in the model that has it, with the operands' types there."""

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for problems that differ only in sizes, addresses and figures."""
        return self.kind, self.category, self.operator, re.sub(r"(?<![a-zA-Z_\d])\d[\w.+-]*", "", self.reason)


def case_of(call: Call, known: Mapping[DeviceTensor, Tensor], with_weights: bool) -> Case:
    """`known` has the model's own numbers, of which only the ranges are kept unless `with_weights`."""
    tensors = list(dict.fromkeys(call.operands))
    operands = {}
    for place, tensor in enumerate(tensors):
        data = known.get(tensor)
        operands[tensor] = Operand(f"x{place}", tensor.spec, *_range(data), data=data if with_weights else None)
    args, kwargs = map_tensors((call.args, call.kwargs), lambda tensor: TtnnObject(operands[tensor].name))
    return Case(call.function, args, kwargs, list(operands.values()))


def numbers_of(call: Call, case: Case) -> dict[DeviceTensor, Tensor]:
    """What the reproducer will give each operand."""
    numbers = (_numbers(operand, seed) for seed, operand in enumerate(case.operands))
    return dict(zip(dict.fromkeys(call.operands), numbers))


def emulated_case(call: Call, known: Mapping[DeviceTensor, Tensor], with_weights: bool) -> Case:
    case = case_of(call, known, with_weights)
    return replace(case, expected=emulated(call, numbers_of(call, case)))


def emulated(call: Call, numbers: Mapping[DeviceTensor, Tensor]) -> list[Tensor] | None:
    """What the call means in torch, where that is defined."""
    try:
        parts = exact_results(call, numbers)
    except (Fault, RuntimeError, LookupError, TypeError, ValueError):
        return None
    if call.results:
        return [rounded(part, result.dtype) for part, result in zip(parts, call.results)]
    return [part.float() if part.is_floating_point() else part for part in parts]


def types_of(operands: Sequence[Operand]) -> str:
    return "; ".join(str(operand.spec) for operand in operands)


def _range(data: Tensor | None) -> tuple[float, float]:
    finite = torch.empty(0) if data is None else data[data.isfinite()]
    if not finite.numel():
        return 0, 1
    low, high = torch.aminmax(finite if finite.is_floating_point() else finite.long())
    return low.item(), high.item()


def _numbers(operand: Operand, seed: int) -> Tensor:
    """As `numbers` in reproducer.py.txt."""
    if operand.data is not None:
        return operand.data
    share = torch.rand(operand.spec.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    if not operand.spec.dtype.is_float:
        return int(operand.low) + (share * (operand.high - operand.low + 1)).long()
    return (operand.low + share * (operand.high - operand.low)).float()
