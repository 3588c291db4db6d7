"""Matrix products, convolutions and average pools. The second matrix, or the filter, passes through SrcA."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tico.devices.ttnn.emulator.kernels.engine import BFLOAT16_BITS, Engine, aligned_in_groups, truncated
from tico.devices.ttnn.emulator.kernels.table import Launch, models
from tico.devices.ttnn.emulator.meanings.conv import prepared, window_sizes, window_sums
from tico.devices.ttnn.emulator.meanings.elementwise import activated
from tico.program.calls.matmul import fused_activation
from tico.program.gelu_table import gelu_from_table
from tico.program.specs import BFLOAT16, FLOAT32, GELU_FROM_TABLE, TtnnObject

_SMALL_WINDOW = 32
_ALIGNED = WeakIdKeyDictionary()


@models("matmul", "linear")
def linear(
    launch: Launch,
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
    core_grid: TtnnObject | None = None,
    program_config: TtnnObject | None = None,
    **options: Any,
) -> Tensor:
    is_placed = bool(core_grid or program_config)
    is_coarse = is_placed or (launch.format_of(0).is_block_float and launch.format_of(1).is_block_float)
    default = Engine(1 if is_coarse else 2, FLOAT32 if launch.result is FLOAT32 else BFLOAT16)
    engine = default.configured(compute_kernel_config)
    if launch.result is FLOAT32:
        b = _aligned_once(b, -1 if transpose_b else -2)
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    total = _with_bias(launch, engine, engine.matmul(a, b, is_short=not launch.has_float32), bias)
    if activation and not is_placed:  # it is a launch of its own
        total = launch.packed(total)
    return launch.packed(_activated(total, fused_activation(activation=activation, program_config=program_config)))


@models("sparse_matmul")
def sparse_matmul(launch: Launch, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    return launch.meaning(a, b, multiply=partial(linear, launch, **options), **options)


@models("conv2d")
def conv2d(
    launch: Launch,
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    bias_tensor: Tensor | None = None,
    conv_config: TtnnObject | None = None,
    compute_config: TtnnObject | None = None,
    **geometry: Any,
) -> Tensor:
    def convolved(weight: Tensor, x: Tensor) -> Tensor:
        return launch.meaning(input_tensor=x, weight_tensor=weight, **geometry)

    engine = Engine(4, FLOAT32 if launch.has_float32 else BFLOAT16).configured(compute_config)
    weight, bias = prepared(weight_tensor, bias_tensor, conv_config)
    if launch.result is FLOAT32:
        weight = _aligned_once(weight, 1)
    total = engine.product(convolved, weight, input_tensor, weight[0].numel(), is_short=not launch.has_float32)
    total = _with_bias(launch, engine, total, bias)
    return launch.packed(_activated(total, conv_config and conv_config.option("activation")))


def _activated(total: Tensor, activation: TtnnObject | None) -> Tensor:
    return gelu_from_table(total) if activation == GELU_FROM_TABLE else activated(total, activation)


def _aligned_once(weight: Tensor, axis: int) -> Tensor:
    """That takes longer than the product. Only a float32 result shows it."""
    forms = _ALIGNED.setdefault(weight, {})
    if axis not in forms:
        forms[axis] = aligned_in_groups(weight.movedim(axis, -2)).movedim(-2, axis).contiguous()
    return forms[axis]


def _with_bias(launch: Launch, engine: Engine, total: Tensor, bias: Tensor | None) -> Tensor:
    """The total goes through SrcA once more, which shows only in a float32 result."""
    if bias is None:
        return total
    return engine.add(total, bias) if launch.result is FLOAT32 else engine.held(total).add_(bias)


@models("avg_pool2d")
def avg_pool2d(
    launch: Launch, x: Tensor, *geometry: Any, compute_kernel_config: TtnnObject | None = None, **options: Any
) -> Tensor:
    """Each element is multiplied by one over its window's size, which is cut to bfloat16."""
    depth = math.prod(options.get("kernel_size") or geometry[4])
    engine = Engine(4, BFLOAT16 if depth <= _SMALL_WINDOW else FLOAT32).configured(compute_kernel_config)
    scalers = truncated(1 / window_sizes(x, *geometry, **options), BFLOAT16_BITS)
    return launch.packed(engine.product(lambda a, b: window_sums(a, *geometry, **options) * b, x, scalers, depth))
