"""Convolution, pooling and upsampling."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.emulator.meanings.elementwise import activated
from tico.devices.ttnn.emulator.table import emulates
from tico.program.calls.conv import Sizes, four_sides, window_counts
from tico.program.specs import DataType, TtnnObject

_PREPARED = WeakIdKeyDictionary()


def _image(x: Tensor, batch: int, height: int, width: int) -> Tensor:
    """NCHW, though still channels-last in memory."""
    return x.reshape(batch, height, width, -1).permute(0, 3, 1, 2)


def _flattened(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(1, 1, -1, image.shape[1])


def _padded(image: Tensor, padding: Sizes, value: float) -> Tensor:
    top, bottom, left, right = four_sides(padding)
    return F.pad(image, (left, right, top, bottom), value=value) if any(padding) else image


def _block_filters(weight: Tensor, dtype: DataType) -> Tensor:
    """Rounded once, as ttnn does, with the output channels along a tile's rows. That takes longer than the product."""
    forms = _PREPARED.setdefault(weight, {})
    if dtype not in forms:
        forms[dtype] = rounded(weight.movedim(0, -1), dtype).movedim(-1, 0).contiguous().to(weight.dtype)
    return forms[dtype]


def prepared(weight: Tensor, bias: Tensor | None, config: TtnnObject | None) -> tuple[Tensor, Tensor | None]:
    """In the format that the config gives them, with the bias as a vector."""
    bias = None if bias is None else bias.flatten()
    if config and (dtype := config.option("weights_dtype")) and dtype.is_block_float:
        return _block_filters(weight, dtype), None if bias is None else rounded(bias, dtype).to(bias.dtype)
    return weight, bias


@emulates("ttnn.conv2d")
def conv2d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    batch_size: int,
    input_height: int,
    input_width: int,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    bias_tensor: Tensor | None = None,
    conv_config: TtnnObject | None = None,
    **configs: Any,
) -> Tensor:
    weight, bias = prepared(weight_tensor, bias_tensor, conv_config)
    image = _padded(_image(input_tensor, batch_size, input_height, input_width), padding, 0)
    result = F.conv2d(image, weight, bias, tuple(stride), 0, tuple(dilation), groups)
    return activated(_flattened(result), conv_config and conv_config.option("activation"))


@emulates("ttnn.max_pool2d")
def max_pool2d(
    x: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool = False,
    **configs: Any,
) -> Tensor:
    rows, columns = window_counts((input_h, input_w), kernel_size, stride, padding, dilation, ceil_mode)
    image = _padded(_image(x, batch_size, input_h, input_w), padding, -torch.inf)
    pooled = F.max_pool2d(image, list(kernel_size), list(stride), 0, list(dilation), ceil_mode)
    return _flattened(pooled[..., :rows, :columns])


def window_sums(
    x: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    is_counting: bool = False,
    **configs: Any,
) -> Tensor:
    """It takes avg_pool2d's arguments. While `is_counting`, padding that counts is 1."""
    rows, columns = window_counts((input_h, input_w), kernel_size, stride, padding, (1, 1), ceil_mode)
    image = _padded(_image(x, batch_size, input_h, input_w), padding, float(is_counting and count_include_pad))
    sums = F.avg_pool2d(image, list(kernel_size), list(stride), 0, ceil_mode, divisor_override=1)
    return _flattened(sums[..., :rows, :columns])


def window_sizes(x: Tensor, *geometry: Any, **options: Any) -> Tensor:
    ones = torch.ones(x.shape[:-1], device="cpu")
    return window_sums(ones, *geometry, is_counting=True, **options)


@emulates("ttnn.avg_pool2d")
def avg_pool2d(x: Tensor, *geometry: Any, **options: Any) -> Tensor:
    return window_sums(x, *geometry, **options) / window_sizes(x, *geometry, **options)


@emulates("ttnn.upsample")
def upsample(x: Tensor, scale_factor: Sizes) -> Tensor:
    return x.repeat_interleave(scale_factor[0], 1).repeat_interleave(scale_factor[1], 2)
