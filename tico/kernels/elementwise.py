"""Elementwise kernels. Most are the torch function that the operator's declaration names."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.ir import Op, ops
from tico.kernels.registry import KERNELS, activated


def _with_activation(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda a, b, *, activation: activated(function(a, b), activation)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _power(a: Tensor, b: Tensor) -> Tensor:
    # With a number, torch multiplies for squares and cubes, as it did in the model.
    if b.ndim == 0 and a.is_floating_point() and b.item() in (2, 3):
        return torch.pow(a, b.item())
    return torch.pow(a, b)


_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    ops.LEAKY_RELU: lambda x, *, alpha: F.leaky_relu(x, alpha),
    ops.GELU: lambda x, *, approximate: F.gelu(x, approximate="tanh" if approximate else "none"),
    ops.CAST: lambda x, *, dtype: x.to(dtype.to_torch()),
    ops.ADD: _with_activation(torch.add),
    ops.SUB: _with_activation(torch.sub),
    ops.MUL: _with_activation(torch.mul),
    ops.DIV: _with_activation(_divide),
    ops.POW: _power,
}
KERNELS.update(_FUNCTIONS)
KERNELS.update({op: getattr(torch, name, None) or getattr(F, name) for op, name in ops.TORCH_NAMES.items()})
