"""Convolution, pooling and upsampling."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tico.lowering.calls.conv import Sizes, four_sides, window_counts
from tico.lowering.specs import DataType, Symbol
from tico.runtime.emulator.elementwise import activated
from tico.runtime.emulator.formats import rounded
from tico.runtime.emulator.table import emulates

_PREPARED = WeakIdKeyDictionary()


def _image(x: Tensor, batch: int, height: int, width: int) -> Tensor:
    """NCHW, though still channels-last in memory."""
    return x.reshape(batch, height, width, -1).permute(0, 3, 1, 2)


def _flattened(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(1, 1, -1, image.shape[1])


def _padded(image: Tensor, padding: Sizes, value: float) -> Tensor:
    top, bottom, left, right = four_sides(padding)
    return F.pad(image, (left, right, top, bottom), value=value) if any(padding) else image


def _prepared(weight: Tensor, dtype: DataType) -> Tensor:
    """Rounded once, as ttnn does, with the output channels along a tile's rows. That takes longer than the product."""
    forms = _PREPARED.setdefault(weight, {})
    if dtype not in forms:
        forms[dtype] = rounded(weight.movedim(0, -1), dtype).movedim(-1, 0).contiguous().to(weight.dtype)
    return forms[dtype]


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
    conv_config: Symbol | None = None,
    **configs: Any,
) -> Tensor:
    config = conv_config or Symbol("ttnn.Conv2dConfig")()
    if (dtype := config.option("weights_dtype")) and dtype.is_block_float:
        weight_tensor = _prepared(weight_tensor, dtype)
        bias_tensor = None if bias_tensor is None else rounded(bias_tensor, dtype).to(bias_tensor.dtype)
    image = _padded(_image(input_tensor, batch_size, input_height, input_width), padding, 0)
    bias = None if bias_tensor is None else bias_tensor.flatten()
    result = F.conv2d(image, weight_tensor, bias, tuple(stride), 0, tuple(dilation), groups)
    return activated(_flattened(result), config.option("activation"))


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


@emulates("ttnn.avg_pool2d")
def avg_pool2d(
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
    **configs: Any,
) -> Tensor:
    rows, columns = window_counts((input_h, input_w), kernel_size, stride, padding, (1, 1), ceil_mode)

    def sums(image: Tensor, border: float) -> Tensor:
        padded = _padded(image, padding, border)
        return F.avg_pool2d(padded, list(kernel_size), list(stride), 0, ceil_mode, divisor_override=1)

    divisor = sums(torch.ones(1, 1, input_h, input_w, device="cpu"), float(count_include_pad))
    return _flattened((sums(_image(x, batch_size, input_h, input_w), 0) / divisor)[..., :rows, :columns])


@emulates("ttnn.upsample")
def upsample(x: Tensor, scale_factor: Sizes) -> Tensor:
    return x.repeat_interleave(scale_factor[0], 1).repeat_interleave(scale_factor[1], 2)
