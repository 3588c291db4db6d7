"""Elementwise functions, computed exactly and then rounded. A chip approximates the transcendental ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.ttnn.emulator.table import emulates
from tico.program.calls.elementwise import UNARY_NAMES
from tico.program.specs import DataType, TtnnObject


def _gelu(x: Tensor, variant: TtnnObject | None = None) -> Tensor:
    return F.gelu(x, approximate="tanh" if variant and variant.name == "Tanh" else "none")


UNARY: dict[str, Callable[..., Tensor]] = {
    # Most are torch's function of the same name.
    **{name: getattr(torch, name, None) or getattr(F, name) for name in UNARY_NAMES - {"nez"}},
    "clamp": lambda x, min=None, max=None: x.clamp(min, max),
    "elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "gelu": _gelu,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: x.clamp(min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: F.leaky_relu(x, negative_slope),
    "nez": lambda x: x != 0,
    "round": lambda x, decimals=0: x.round(decimals=decimals),
    "softplus": lambda x, beta=1.0, threshold=20.0: F.softplus(x, beta, threshold),
}

_BINARY_AS_IN_TORCH = """
    add bitwise_and bitwise_right_shift bitwise_xor eq ge gt le logical_and logical_or lt maximum minimum multiply ne
    pow subtract
"""


def _dividing(divide: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A chip does not trap on an integer zero, and `where` may well discard the result."""
    return lambda a, b, **mode: divide(a, b if b.is_floating_point() else b.masked_fill(b == 0, 1), **mode)


BINARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _BINARY_AS_IN_TORCH.split()},
    **{name: _dividing(getattr(torch, name)) for name in ("divide", "remainder")},
    "rsub": lambda a, b: b - a,
}

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "GELU": lambda x, *mode: F.gelu(x),
    "GELU_TANH": lambda x: F.gelu(x, approximate="tanh"),
}


def activated(x: Tensor, *activations: TtnnObject | None) -> Tensor:
    """`x` after the fused activations, each a `specs.unary`."""
    for activation in filter(None, activations):
        kind, *parameters = activation.args or ()
        function: Any = _ACTIVATIONS.get(kind.name) or UNARY[kind.name.lower()]
        x = function(x, *parameters)
    return x


def _tensor(operand: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    # A scalar reaches the device as float32.
    return torch.tensor(operand, dtype=torch.float32 if like.is_floating_point() else like.dtype, device="cpu")


def _emulate_binary(name: str, function: Callable[..., Tensor]) -> None:
    @emulates(f"ttnn.{name}")
    def binary(
        a: Tensor,
        b: Tensor | float,
        *,
        dtype: DataType | None = None,
        activations: Sequence[TtnnObject] = (),
        input_tensor_a_activations: Sequence[TtnnObject] = (),
        input_tensor_b_activations: Sequence[TtnnObject] = (),
        **options: Any,
    ) -> Tensor:
        a, b = activated(a, *input_tensor_a_activations), activated(_tensor(b, a), *input_tensor_b_activations)
        return activated(function(a, b, **options), *activations)


for _name, _function in UNARY.items():
    emulates(f"ttnn.{_name}")(_function)
for _name, _function in BINARY.items():
    _emulate_binary(_name, _function)


emulates("ttnn.atan2")(torch.atan2)


@emulates("ttnn.where")
def where(condition: Tensor, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
    return torch.where(condition != 0, _tensor(if_true, condition), _tensor(if_false, condition))


@emulates("ttnn.typecast")
def typecast(x: Tensor, dtype: DataType) -> Tensor:
    return x
