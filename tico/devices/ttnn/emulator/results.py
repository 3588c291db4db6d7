"""One call apart from its Program: what it means, and what its kernel is expected to give."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.emulator.kernels import kernel_of
from tico.devices.ttnn.emulator.table import EMULATIONS
from tico.program.calls import FUNCTIONS
from tico.program.steps import Call, DeviceTensor, map_tensors
from tico.support.arguments import as_tuple

Numbers = Mapping[DeviceTensor, Tensor]


def exact_results(call: Call, numbers: Numbers) -> list[Tensor]:
    """What the call means. Floats are float64 and are not rounded to the result's format; integers wrap."""

    def operand(tensor: DeviceTensor) -> Tensor:
        data = rounded(numbers[tensor], tensor.dtype)
        return data.double() if tensor.dtype.is_float else data

    parts = _applied(EMULATIONS[call.function], call, operand)
    if not call.results:
        return parts
    return [part.double() if x.dtype.is_float else rounded(part, x.dtype) for part, x in zip(parts, call.results)]


def emulated_results(call: Call, numbers: Numbers, arch: str) -> list[Tensor]:
    """What the emulator expects of the call's kernel on `arch`, in the results' formats."""
    function = kernel_of(call, arch) or EMULATIONS[call.function]
    parts = _applied(function, call, lambda tensor: rounded(numbers[tensor], tensor.dtype))
    return [rounded(part, result.dtype) for part, result in zip(parts, call.results)] if call.results else parts


def _applied(
    function: Callable[..., Tensor | tuple[Tensor, ...]], call: Call, operand: Callable[[DeviceTensor], Tensor]
) -> list[Tensor]:
    args, kwargs = map_tensors((call.args, FUNCTIONS[call.function].own_arguments(call.kwargs)), operand)
    found = function(*args, **kwargs)
    return [part.clone() for part in as_tuple(found)]
