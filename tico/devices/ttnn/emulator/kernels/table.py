"""The registry of models of kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.emulator.kernels.engine import packed, without_nan
from tico.devices.ttnn.emulator.table import EMULATIONS
from tico.program.specs import FLOAT32, DataType
from tico.program.steps import Call, DeviceTensor

F = TypeVar("F", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Tensor]] = {}


@dataclass(frozen=True)
class Launch:
    """What a model knows of its call, besides the arguments."""

    call: Call
    arch: str

    @property
    def meaning(self) -> Callable[..., Any]:
        return EMULATIONS[self.call.function]

    @property
    def name(self) -> str:
        return self.call.function.rpartition(".")[2]

    @property
    def result(self) -> DataType:
        return self.call.results[0].dtype

    @property
    def has_float32(self) -> bool:
        return any(tensor.dtype is FLOAT32 for tensor in (*self.call.operands, *self.call.results))

    def format_of(self, place: int) -> DataType:
        """Of a positional argument. A scalar takes the first tensor's."""
        argument = self.call.args[place]
        return (argument if isinstance(argument, DeviceTensor) else self.call.operands[0]).dtype

    def packed(self, x: Tensor) -> Tensor:
        """The result, rounded by the packer."""
        return packed(x, self.result) if self.result.is_float else rounded(x, self.result)

    def stored(self, x: Tensor) -> Tensor:
        """The result, rounded by the vector engine, whose ties go to even."""
        is_short = self.result.is_float and self.result is not FLOAT32
        return rounded(without_nan(x.float()) if is_short else x, self.result)


def models(*names: str) -> Callable[[F], F]:
    """Register how the kernel of each ttnn function computes floats.

    The function takes a Launch and then the meaning's arguments. Its result is in the call's format already.
    """

    def register(function: F) -> F:
        KERNELS.update({f"ttnn.{name}": function for name in names})
        return function

    return register


def kernel_of(call: Call, arch: str) -> Callable[..., Tensor] | None:
    """None where the kernel gives the meaning, rounded: for integers, and for functions that only move or choose."""
    model = KERNELS.get(call.function)
    if model is None or not call.results or not call.operands[0].dtype.is_float:
        return None
    launch = Launch(call, arch)
    return lambda *args, **kwargs: model(launch, *args, **kwargs)
