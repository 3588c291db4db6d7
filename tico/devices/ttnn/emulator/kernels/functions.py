"""The vector engine's approximations, before they are rounded to a format.

Each is the true function with an error whose shape and size were fitted to the simulator's results. A polynomial that
minimises the largest error leaves one that swings like a Chebyshev polynomial of the next degree.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.ttnn.emulator.kernels.engine import BFLOAT16_BITS, truncated
from tico.devices.ttnn.emulator.table import EMULATIONS
from tico.program.specs import TtnnObject

_SOFTPLUS_REACH = 5.0
_LARGEST_ANGLE = 2**22 * math.pi


def fast_exp(x: Tensor) -> Tensor:
    """Schraudolph's: a straight line between powers of two, in 256 steps, lowered to be within 3% either way."""
    steps = (x * (256 / math.log(2)) + (256 * 127 - 11.18)).nan_to_num_(0).clamp_(0, 256 * 255).round_()
    return (steps.int() << 15).view(torch.float32)


def _ripple(share: Tensor, degree: int) -> Tensor:
    """Between -1 and 1, for a `share` of the fitted interval."""
    return (2 * share - 1).clamp_(-1, 1).acos_().mul_(degree).cos_()


def _as_a_parabola(power: Tensor) -> Tensor:
    """`power`, had it come from a parabola between powers of two."""
    share = power.abs().log2_().remainder_(1).nan_to_num_(0)
    return power * (1 - 1.72e-3 * _ripple(share, 3))


def _scattered(exact: Tensor, x: Tensor, size: float) -> Tensor:
    """With a relative error of about `size`, drawn from the last bits of `x`. A result that fits float32 gets none."""
    draw = (((x.view(torch.int32) & 0xFFF) * 2531 + 2048) & 0xFFF).double() / 2048 - 1
    return exact.where(exact == exact.float(), exact * (1 + draw * size * math.sqrt(3))).float()


def _erf(x: Tensor) -> Tensor:
    return _scattered(x.double().erf(), x, 7e-8).clamp_(-1, 1)


def _gelu(x: Tensor, variant: TtnnObject | None = None) -> Tensor:
    if variant and variant.name == "Tanh":
        return F.gelu(x, approximate="tanh")
    return x * 0.5 * (1 + _erf(x * math.sqrt(0.5)))


def _short_erf(x: Tensor) -> Tensor:
    near = x.clamp(-3, 3)
    return x.erf() * (1 - 3.3e-3 * (1.1 * near).cos() * (1 - near.square() / 9))


def _short_softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """It has no tails: beyond its polynomial it is relu."""
    return torch.where((x * beta).abs() > _SOFTPLUS_REACH, (x * beta).relu() / beta, F.softplus(x, beta, threshold))


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    distance = (x * beta).abs()
    error = 4e-5 * _ripple(distance / _SOFTPLUS_REACH, 9) / (1 + 4 * distance)
    return F.softplus(x, beta, threshold) + error.masked_fill_(distance > _SOFTPLUS_REACH, 0) / beta


def _power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """It has no special cases. Each gives something else than it should, which stands for whatever the kernel gives."""
    power, exponent = _scattered(base.double().pow(exponent), base, 4.5e-8), torch.as_tensor(exponent, device="cpu")
    is_special = ~base.isfinite() | ~exponent.isfinite()
    return power.where(~is_special, torch.where(power.isnan(), math.inf, math.nan))


def _cut(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For kernels that do not round before they store."""
    return lambda *args, **options: truncated(function(*args, **options).float(), BFLOAT16_BITS)


def _periodic(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The count of half turns has 22 bits. Beyond them the polynomial gets a huge argument, and gives a huge result."""
    return lambda x: function(x) + x.where(x.abs() > _LARGEST_ANGLE, 0)


def _remainder(a: Tensor, b: Tensor | float) -> Tensor:
    """The multiple of `b` is rounded before it is subtracted."""
    exact = a.remainder(b)
    found = a - ((a - exact) / b).round_() * b
    return torch.where((found / b > 0) & (found / b < 1), found, exact)


_UNROUNDED = "clamp hardsigmoid hardtanh leaky_relu maximum minimum where"
_IN_EVERY_FORMAT: dict[str, Callable[..., Tensor]] = {
    "sin": _periodic(torch.sin),
    "cos": _periodic(torch.cos),
    "remainder": _remainder,
}

IN_BFLOAT16: dict[str, Callable[..., Tensor]] = {
    **_IN_EVERY_FORMAT,
    **{name: _cut(EMULATIONS[f"ttnn.{name}"]) for name in _UNROUNDED.split()},
    "erf": _short_erf,
    "exp": lambda x: _as_a_parabola(x.exp()),
    "hardswish": lambda x: x * _cut(F.hardsigmoid)(x),
    "pow": lambda a, b: _as_a_parabola(a.pow(b)),
    "softplus": _short_softplus,
}
"""The rest are as good as their format."""

IN_FLOAT32: dict[str, Callable[..., Tensor]] = {
    **_IN_EVERY_FORMAT,
    "erf": _erf,
    "gelu": _gelu,
    "pow": _power,
    "softplus": _softplus,
}
