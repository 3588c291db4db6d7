"""Elementwise functions, computed exactly and then rounded. A chip approximates the transcendental ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.lowering.specs import DataType, Symbol
from tico.runtime.emulator.table import emulates

_AS_IN_TORCH = """
    abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf erfc exp exp2 expm1 floor isfinite isinf isnan
    log log10 log1p log2 logical_not neg reciprocal relu rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc
"""


def _gelu(x: Tensor, variant: Symbol | None = None) -> Tensor:
    return F.gelu(x, approximate="tanh" if variant and variant.name == "Tanh" else "none")


UNARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    **{name: getattr(F, name) for name in ("hardsigmoid", "hardswish", "mish", "relu6", "silu")},
    "clamp": lambda x, min=None, max=None: x.clamp(min, max),
    "elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "eqz": lambda x: x == 0,
    "gelu": _gelu,
    "gez": lambda x: x >= 0,
    "gtz": lambda x: x > 0,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: x.clamp(min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: F.leaky_relu(x, negative_slope),
    "lez": lambda x: x <= 0,
    "ltz": lambda x: x < 0,
    "nez": lambda x: x != 0,
    "round": lambda x, decimals=0: x.round(decimals=decimals),
    "softplus": lambda x, beta=1.0, threshold=20.0: F.softplus(x, beta, threshold),
}

_BINARY_AS_IN_TORCH = """
    add bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor eq ge gt le logical_and logical_or
    logical_xor lt maximum minimum multiply ne pow subtract
"""


def _dividing(divide: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A chip does not trap on an integer zero, and `where` may well discard the result."""
    return lambda a, b, **mode: divide(a, b if b.is_floating_point() else b.masked_fill(b == 0, 1), **mode)


BINARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _BINARY_AS_IN_TORCH.split()},
    **{name: _dividing(getattr(torch, name)) for name in ("divide", "fmod", "remainder")},
    "rsub": lambda a, b: b - a,
    "squared_difference": lambda a, b: (a - b).square(),
}

_ACTIVATIONS = {"RECIP": torch.reciprocal, "GELU": lambda x, approximate=False: F.gelu(x)}
_ACTIVATIONS["GELU_TANH"] = lambda x: F.gelu(x, approximate="tanh")


def activated(x: Tensor, *activations: Symbol | None) -> Tensor:
    """`x` after the fused activations, each a `specs.unary`."""
    for activation in filter(None, activations):
        kind, *parameters = activation.args or ()
        function: Any = _ACTIVATIONS.get(kind.name) or UNARY[kind.name.lower()]
        x = function(x, *parameters)
    return x


def _tensor(operand: Tensor | float, like: Tensor) -> Tensor:
    return operand if isinstance(operand, Tensor) else torch.tensor(operand, dtype=like.dtype)


def _emulate_binary(name: str, function: Callable[..., Tensor]) -> None:
    @emulates(f"ttnn.{name}")
    def binary(
        a: Tensor,
        b: Tensor | float,
        *,
        dtype: DataType | None = None,
        activations: Sequence[Symbol] = (),
        input_tensor_a_activations: Sequence[Symbol] = (),
        input_tensor_b_activations: Sequence[Symbol] = (),
        fast_and_approximate_mode: bool = False,
        **options: Any,
    ) -> Tensor:
        left, right = activated(a, *input_tensor_a_activations), activated(_tensor(b, a), *input_tensor_b_activations)
        return activated(function(left, right, **options), *activations)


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
