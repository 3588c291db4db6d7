"""Norms, softmax and reductions. With float32 accumulation each step still reads its operands as TF32."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tico.devices.ttnn.emulator.kernels.engine import BFLOAT16_BITS, TF32_BITS, Engine, truncated, without_nan
from tico.devices.ttnn.emulator.kernels.functions import fast_exp
from tico.devices.ttnn.emulator.kernels.table import Launch, models
from tico.program.specs import BFLOAT16, FLOAT32, TILE_SIZE, TtnnObject, round_up


@models("layer_norm", "rms_norm")
def norm(
    launch: Launch,
    x: Tensor,
    *,
    epsilon: float = 1e-12,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual_input_tensor: Tensor | None = None,
    compute_kernel_config: TtnnObject | None = None,
    **options: Any,
) -> Tensor:
    centres = launch.name == "layer_norm"
    engine = Engine(4, FLOAT32 if centres else BFLOAT16).configured(compute_kernel_config)

    def mean(y: Tensor) -> Tensor:
        return engine.held(engine.total(y, -1) / y.shape[-1])

    if residual_input_tensor is not None:
        x = engine.add(x, residual_input_tensor)
    if centres:
        x = engine.add(x, -mean(x))
    variance = engine.add(mean(engine.multiply(x, x)), _scaler(epsilon))
    x = engine.multiply(x, engine.held(variance.rsqrt()))
    if weight is not None:
        x = engine.multiply(x, weight.flatten())
    return launch.packed(x if bias is None else engine.add(x, bias.flatten()))


@models("softmax")
def softmax(
    launch: Launch, x: Tensor, dim: int = -1, *, compute_kernel_config: TtnnObject | None = None, **options: Any
) -> Tensor:
    engine = Engine(4, FLOAT32 if launch.has_float32 else BFLOAT16).configured(compute_kernel_config)
    largest = truncated(x.amax(dim, keepdim=True), TF32_BITS)
    shifted = engine.add(x, -largest)
    powers = engine.held(fast_exp(shifted) if engine.approximates else shifted.exp_())
    result = engine.multiply(powers, engine.held(1 / engine.total(powers, dim)))
    # The matrix engine takes -inf for a number, so a row of it is uniform, with its tile padding.
    return launch.packed(result.masked_fill_(largest == -torch.inf, 1 / round_up(x.shape[dim])))


@models("max", "min")
def extreme(launch: Launch, x: Tensor, *args: Any, **options: Any) -> Tensor:
    return launch.meaning(without_nan(x), *args, **options)


@models("sum", "mean")
def reduce(
    launch: Launch, x: Tensor, dim: Any, keepdim: bool = False, *, compute_kernel_config: TtnnObject | None = None
) -> Tensor:
    engine = Engine(4, FLOAT32).configured(compute_kernel_config)
    axes = [dim] if isinstance(dim, int) else list(dim)
    count = math.prod(x.shape[axis] for axis in axes)
    if launch.has_float32 and engine.dst is FLOAT32:
        total = functools.reduce(_tile_after_tile, axes, x) * (1 / count if launch.name == "mean" else 1)
    else:
        total = engine.total(x, axes, _scaler(1 / count) if launch.name == "mean" else None)
    return launch.packed(total if keepdim else total.squeeze(axes))


def _tile_after_tile(x: Tensor, axis: int) -> Tensor:
    """The vector engine's sum, which keeps every digit of a float32."""
    first, *others = x.split(TILE_SIZE, axis)
    total = first.clone()
    for tile in others:
        total.narrow(axis, 0, tile.shape[axis]).add_(tile)
    return total.sum(axis, keepdim=True)


def _scaler(number: float) -> Tensor:
    """The host cuts a kernel's constant to bfloat16."""
    return truncated(torch.tensor(number, dtype=torch.float32, device="cpu"), BFLOAT16_BITS)
