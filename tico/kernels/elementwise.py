"""Elementwise kernels."""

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
    ops.ABS: torch.abs,
    ops.NEG: torch.neg,
    ops.SIGN: torch.sign,
    ops.SQUARE: torch.square,
    ops.EXP: torch.exp,
    ops.LOG: torch.log,
    ops.SQRT: torch.sqrt,
    ops.RSQRT: torch.rsqrt,
    ops.SIN: torch.sin,
    ops.COS: torch.cos,
    ops.TANH: torch.tanh,
    ops.LOGISTIC: torch.sigmoid,
    ops.FLOOR: torch.floor,
    ops.CEIL: torch.ceil,
    ops.ROUND: torch.round,
    ops.RELU: torch.relu,
    ops.RELU6: F.relu6,
    ops.RELU_N1_TO_1: F.hardtanh,
    ops.ELU: F.elu,
    ops.HARD_SWISH: F.hardswish,
    ops.LEAKY_RELU: lambda x, *, alpha: F.leaky_relu(x, alpha),
    ops.GELU: lambda x, *, approximate: F.gelu(x, approximate="tanh" if approximate else "none"),
    ops.LOGICAL_NOT: torch.logical_not,
    ops.CAST: lambda x, *, dtype: x.to(dtype.to_torch()),
    ops.SILU: F.silu,
    ops.HARD_SIGMOID: F.hardsigmoid,
    ops.SOFTPLUS: F.softplus,
    ops.ERF: torch.erf,
    ops.EXPM1: torch.expm1,
    ops.LOG1P: torch.log1p,
    ops.TRUNC: torch.trunc,
    ops.ADD: _with_activation(torch.add),
    ops.SUB: _with_activation(torch.sub),
    ops.MUL: _with_activation(torch.mul),
    ops.DIV: _with_activation(_divide),
    ops.FLOOR_DIV: torch.floor_divide,
    ops.FLOOR_MOD: torch.remainder,
    ops.POW: _power,
    ops.MAXIMUM: torch.maximum,
    ops.MINIMUM: torch.minimum,
    ops.ATAN2: torch.atan2,
    ops.BITWISE_XOR: torch.bitwise_xor,
    ops.RIGHT_SHIFT: torch.bitwise_right_shift,
    ops.EQUAL: torch.eq,
    ops.NOT_EQUAL: torch.ne,
    ops.LESS: torch.lt,
    ops.LESS_EQUAL: torch.le,
    ops.GREATER: torch.gt,
    ops.GREATER_EQUAL: torch.ge,
    ops.LOGICAL_AND: torch.logical_and,
    ops.LOGICAL_OR: torch.logical_or,
    ops.SELECT_V2: torch.where,
}
KERNELS.update(_FUNCTIONS)
