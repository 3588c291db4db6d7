"""Elementwise kernels. In 16 bits or fewer they give an infinity for NaN, and all but comparisons take it for one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.emulator.kernels.engine import Engine, without_nan
from tico.devices.ttnn.emulator.kernels.functions import IN_BFLOAT16, IN_FLOAT32
from tico.devices.ttnn.emulator.kernels.table import Launch, models
from tico.devices.ttnn.emulator.meanings.elementwise import BINARY, UNARY, activated
from tico.program.calls.elementwise import OPERAND_ACTIVATIONS
from tico.program.specs import BFLOAT16, FLOAT32, TtnnObject

_SUMS = ("add", "subtract", "rsub")
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt")
_SCALAR_IS_A_TILE = {*_SUMS, *_COMPARISONS, "multiply", "divide"}
_COMPARING = {"clamp", "hardtanh", "maximum", "minimum", "relu", "leaky_relu", "elu", "softplus"}
_COMPARING |= {"hardsigmoid", "hardswish", "sigmoid", "silu"}
"""These take a NaN for an infinity in float32 too."""


def _operands(launch: Launch, args: Sequence[Any]) -> list[Any]:
    def operand(x: Any, is_short: bool) -> Any:
        if isinstance(x, Tensor):
            loses_nan = launch.name in _COMPARING or (is_short and launch.name not in _COMPARISONS)
            return without_nan(x) if loses_nan else x
        if launch.name in _SCALAR_IS_A_TILE:
            return rounded(torch.tensor(x, dtype=torch.float32, device="cpu"), BFLOAT16 if is_short else FLOAT32)
        return x

    return [operand(x, launch.format_of(place) is not FLOAT32) for place, x in enumerate(args)]


@models(*(name for name in (*UNARY, *BINARY, "atan2", "where", "typecast") if name not in _SUMS))
def on_the_vector_engine(launch: Launch, *args: Any, **options: Any) -> Tensor:
    approximations = IN_FLOAT32 if launch.format_of(0) is FLOAT32 else IN_BFLOAT16
    operands = _operands(launch, args)
    for place, keyword in enumerate(OPERAND_ACTIVATIONS):
        for activation in options.pop(keyword, ()):  # its result passes through a buffer of the operand's format
            approximation = approximations.get(activation.args[0].name.lower())
            x = operands[place]
            operands[place] = launch.stored(approximation(x) if approximation else activated(x, activation))
    return launch.stored(approximations.get(launch.name, launch.meaning)(*operands, **options))


@models(*_SUMS)
def add(launch: Launch, *args: Tensor | float, activations: Sequence[TtnnObject] = (), **options: Any) -> Tensor:
    """On the matrix engine, unless both operands are float32."""
    a, b = _operands(launch, args)
    a, b = -a if launch.name == "rsub" else a, -b if launch.name == "subtract" else b
    if launch.format_of(0) is launch.format_of(1) is FLOAT32:
        return launch.packed(activated(a + b, *activations))
    total = Engine(dst=FLOAT32 if launch.has_float32 else BFLOAT16).add(a, b)
    for activation in activations:
        kind, *parameters = activation.args or ()
        approximation = None if launch.has_float32 else IN_BFLOAT16.get(kind.name.lower())
        total = approximation(total, *parameters) if approximation else activated(total, activation)
    return launch.stored(total) if activations else launch.packed(total)
