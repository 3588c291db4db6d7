"""The arithmetic of a Tensix core, after Tenstorrent's ISA documents, on float32 tensors.

The matrix engine reads its operands from the registers SrcA and SrcB, and accumulates in Dst. The packer writes Dst to
memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.ttnn.emulator.formats import rounded
from tico.program.specs import BFLOAT16, FLOAT32, DataType, TtnnObject

Product = Callable[[Tensor, Tensor], Tensor]

TF32_BITS, BFLOAT16_BITS = 10, 7
"""Of the mantissa, as are all counts of bits here. SrcA and SrcB hold TF32."""
_A_FIRST, _A_ALL, _B_FIRST, _B_ALL = 4, 9, 6, 10
"""How much of each operand the first fidelity phase multiplies, and how much all phases together."""
_PHASES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
_DEPTH_OF_A_STEP = 16
"""Dst is rounded after each phase of each step of a sum."""
_DRIFT = 0.04
"""Of a rounding's mean error, fitted to the simulator."""
_GROUP = 8
_GROUP_FIT = 0.62
"""Makes the aligned rows of a matrix lose what aligned products do on the simulator."""
_EXPONENT = 0x7F800000


def truncated(x: Tensor, bits: int) -> Tensor:
    return (x.view(torch.int32) & (-1 << (23 - bits))).view(torch.float32)


def nearest(x: Tensor, bits: int) -> Tensor:
    """Ties go away from zero, and NaN becomes infinity."""
    result = without_nan(x)
    result.view(torch.int32).add_(1 << (22 - bits)).bitwise_and_(-1 << (23 - bits))
    return result


def packed(x: Tensor, dtype: DataType = BFLOAT16) -> Tensor:
    """As the packer writes it."""
    if dtype is FLOAT32:
        return x
    result = nearest(x, BFLOAT16_BITS)
    return result if dtype is BFLOAT16 else rounded(result, dtype)


def without_nan(x: Tensor) -> Tensor:
    return x.nan_to_num(torch.inf, torch.inf, -torch.inf)


def _after_roundings(total: Tensor, once: Tensor, count: float) -> Tensor:
    """A sum that was rounded `count` times on its way. The error of rounding it `once` is scaled to stand for all."""
    return total + (once - total).nan_to_num_(0, 0, 0) * math.sqrt((count + 1) / 2)


def _aligned(x: Tensor, largest: Tensor, bits: int) -> Tensor:
    """`x` rounded to the last place that `largest` has with a mantissa of `bits`."""
    power = (largest.view(torch.int32) & _EXPONENT).view(torch.float32)
    # Adding this pushes the lower places out of a float32. The clamp keeps it finite beside a mask.
    offset = power.clamp_(max=2.0**100).mul_(1.5 * 2 ** (23 - bits))
    return (x + offset).sub_(offset)


def aligned_in_groups(x: Tensor) -> Tensor:
    """Each 8 products of a sum are rounded to the last place of their largest. This stands in for that.

    Rounding the products would take a pass over each of them, so the rows of the second matrix are rounded instead.
    """
    depth = x.shape[-2]
    groups = F.pad(truncated(x, _A_ALL), (0, 0, 0, -depth % _GROUP)).unflatten(-2, (-1, _GROUP))
    return _aligned(groups, groups.abs().amax(-2, keepdim=True) * _GROUP_FIT, _A_ALL).flatten(-3, -2)[..., :depth, :]


@dataclass(frozen=True)
class Engine:
    """The matrix engine under one compute config."""

    phases: int = 4
    """1 for LoFi, to 4 for HiFi4."""
    dst: DataType = BFLOAT16
    approximates: bool = False
    sums_blocks: bool = True
    """The packer adds up blocks of a long sum in L1, so that Dst holds only short ones."""

    def configured(self, config: TtnnObject | None) -> Engine:
        """As `config` says. Without one, `self` is the kernel's default."""
        if config is None:
            return self
        fidelity = config.option("math_fidelity")
        dst = FLOAT32 if config.option("fp32_dest_acc_en") else BFLOAT16
        approximates, sums_blocks = config.option("math_approx_mode", True), config.option("packer_l1_acc", False)
        return Engine(_PHASES[fidelity.name] if fidelity else 1, dst, approximates, sums_blocks)

    def held(self, x: Tensor) -> Tensor:
        """In Dst, or in a buffer of its format."""
        return packed(x, self.dst)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """The smaller operand is first rounded to the last place of the larger."""
        a, b = truncated(a, TF32_BITS), truncated(b, TF32_BITS)
        return self.held(_aligned(a + b, torch.maximum(a.abs(), b.abs()), TF32_BITS))

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return self.product(torch.mul, a, b, 1)

    def matmul(self, left: Tensor, right: Tensor, is_short: bool) -> Tensor:
        return self.product(lambda a, b: b @ a, right, left, left.shape[-1], is_short)

    def total(self, x: Tensor, dim: int | list[int], scaler: Tensor | None = None) -> Tensor:
        """A reduction is a product with a tile of `scaler`, or of ones. It keeps its dimensions."""
        depth = math.prod(x.shape[axis] for axis in ([dim] if isinstance(dim, int) else dim))
        scaler = torch.ones((), device="cpu") if scaler is None else scaler
        return self.held(self.product(lambda a, b: a.sum(dim, True) * b, x, scaler, depth))

    def product(self, function: Product, a: Tensor, b: Tensor, depth: int, is_short: bool = False) -> Tensor:
        """`function` sums `depth` products of SrcA's `a` and SrcB's `b`. Each phase multiplies a part of each mantissa.

        `is_short` says that operands and result have 16 bits or fewer. Then what HiFi3 leaves out is a thirtieth of the
        result's rounding, and is not worth a second product.
        """
        if self.dst is BFLOAT16 and depth <= _DEPTH_OF_A_STEP:
            return self._phase_by_phase(function, a, b)
        if self.phases == 1 or not is_short:
            a = truncated(a, _A_FIRST if self.phases == 1 else _A_ALL)
        if self.phases <= 2 or not is_short:
            b = truncated(b, _B_FIRST if self.phases <= 2 else _B_ALL)
        total = function(a, b)
        if self.phases == 3 and not is_short:
            total -= function(_rest(a, _A_FIRST, _A_ALL), _rest(b, _B_FIRST, _B_ALL)).nan_to_num_(0, 0, 0)
        if self.dst is FLOAT32:
            return total
        roundings = math.ceil(depth / _DEPTH_OF_A_STEP) * self.phases
        if self.sums_blocks:
            return _after_roundings(total, packed(total), min(roundings, 4 * math.sqrt(roundings)))
        # Ties go away from zero, so a long sum also drifts that way.
        drift = (packed(total) - total).nan_to_num_(0, 0, 0).copysign_(total).mul_(_DRIFT * roundings)
        return _after_roundings(total, packed(total), roundings) + drift

    def _phase_by_phase(self, function: Product, a: Tensor, b: Tensor) -> Tensor:
        of_a = truncated(a, _A_FIRST), _rest(a, _A_FIRST, _A_ALL)
        of_b = truncated(b, _B_FIRST), _rest(b, _B_FIRST, _B_ALL)
        total = packed(function(of_a[0], of_b[0]))
        for phase in range(1, self.phases):
            total = packed(total + function(of_a[phase % 2], of_b[phase // 2]).nan_to_num_(0, 0, 0))
        return total


def _rest(x: Tensor, first: int, every: int) -> Tensor:
    """What the first phase leaves of a mantissa."""
    return truncated(x, every) - truncated(x, first)
