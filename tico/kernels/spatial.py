"""Kernels of convolutions, pools and resizing. To torch, a permuted NHWC tensor is channels-last: nothing is copied."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.ir import ops
from tico.kernels.movement import Pairs
from tico.kernels.registry import activated, kernel

Ints = tuple[int, ...]


def _channels_first(x: Tensor) -> Tensor:
    return x.movedim(-1, 1)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1)


def _padded(x: Tensor, padding: Pairs, value: float = 0.0) -> Tensor:
    return F.pad(x, [amount for pair in reversed(padding) for amount in pair], value=value)


def convolution_padding(padding: Pairs, stride: Ints, taps: Sequence[int]) -> list[int] | None:
    """The padding as torch's convolution takes it, or None if the image has to be padded first."""
    # Channels-last, oneDNN can crash where a stride steps over all of the image and meets only padding.
    may_miss = stride[-1] > 1 and padding[-1][0] >= taps[-1]
    return None if may_miss else _even(padding)


def pool_padding(padding: Pairs, kernel: Ints) -> list[int] | None:
    """The padding as torch's pools take it, or None if the image has to be padded first."""
    return None if any(before > taps // 2 for (before, _), taps in zip(padding, kernel)) else _even(padding)


def _even(padding: Pairs) -> list[int] | None:
    return [before for before, _ in padding] if all(before == after for before, after in padding) else None


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor, *, stride: Ints, dilation: Ints, padding: Pairs, activation: str
) -> Tensor:
    """`weight` is in torch's order."""
    x, groups = _channels_first(x), x.shape[-1] // weight.shape[1]
    if (even := convolution_padding(padding, stride, weight.shape[2:])) is None:
        x, even = _padded(x, padding), [0] * len(padding)
    if stride[-1] > 1 and x.shape[-1] + 2 * even[-1] - dilation[-1] * (weight.shape[-1] - 1) <= stride[-1]:
        # Channels-last, oneDNN can get a strided result that is one pixel wide wrong.
        x, weight = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, weight))
    result = torch.convolution(x, weight, bias, stride, even, dilation, False, [0] * len(stride), groups)
    return _channels_last(activated(result, activation))


@kernel(ops.CONV_2D)
def conv_2d(x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any) -> Tensor:
    return _convolve(x, _channels_first(weight), bias, **attrs)


@kernel(ops.DEPTHWISE_CONV_2D)
def depthwise_conv_2d(x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any) -> Tensor:
    return _convolve(x, weight.permute(3, 0, 1, 2), bias, **attrs)


@kernel(ops.CONV_3D)
def conv_3d(x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any) -> Tensor:
    return _convolve(x, weight.permute(4, 3, 0, 1, 2), bias, **attrs)


@kernel(ops.TRANSPOSE_CONV)
def transpose_conv(x: Tensor, weight: Tensor, bias: Tensor, *, stride: Ints, padding: Pairs, activation: str) -> Tensor:
    full = F.conv_transpose2d(_channels_first(x), weight.permute(3, 0, 1, 2), stride=stride)
    cut = _padded(full, [(-before, -after) for before, after in padding])
    return activated(_channels_last(cut) + bias, activation)


@kernel(ops.MAX_POOL_2D)
def max_pool_2d(x: Tensor, *, kernel: Ints, stride: Ints, dilation: Ints, padding: Pairs) -> Tensor:
    x = _channels_first(x)
    if (even := pool_padding(padding, kernel)) is not None:
        return _channels_last(F.max_pool2d(x, kernel, stride, even, dilation))
    return _channels_last(F.max_pool2d(_padded(x, padding, -math.inf), kernel, stride, 0, dilation))


@kernel(ops.AVERAGE_POOL_2D)
def average_pool_2d(x: Tensor, *, kernel: Ints, stride: Ints, padding: Pairs) -> Tensor:
    x = _channels_first(x)
    if (even := pool_padding(padding, kernel)) is not None:
        return _channels_last(F.avg_pool2d(x, kernel, stride, even, count_include_pad=False))
    total, share = (
        F.avg_pool2d(_padded(image, padding), kernel, stride) for image in (x, x.new_ones(1, 1, *x.shape[2:]))
    )
    return _channels_last(total / share)


@kernel(ops.RESIZE_NEAREST_NEIGHBOR)
def resize_nearest(x: Tensor, *, size: Sequence[int], align_corners: bool, half_pixel_centers: bool) -> Tensor:
    for axis, new in zip((2, 1), reversed(size)):
        pixels = ops.nearest_pixels(x.shape[axis], new, align_corners, half_pixel_centers)
        x = x.index_select(axis, x.new_tensor(pixels, dtype=torch.int64))
    return x


@kernel(ops.RESIZE_BILINEAR)
def resize_bilinear(x: Tensor, *, size: Sequence[int], align_corners: bool, half_pixel_centers: bool) -> Tensor:
    if align_corners or half_pixel_centers:
        return _channels_last(F.interpolate(_channels_first(x), size, mode="bilinear", align_corners=align_corners))
    # Circle's third mode, in which pixel i lies at i * old / new, is not one of torch's.
    for axis, new in zip((1, 2), size):
        old = x.shape[axis]
        places = torch.arange(new, dtype=torch.promote_types(x.dtype, torch.float32), device="cpu") * (old / new)
        low = places.floor().long()
        share = (places - low).to(x.dtype).view(new, *[1] * (3 - axis))
        x = torch.lerp(x.index_select(axis, low), x.index_select(axis, (low + 1).clamp(max=old - 1)), share)
    return x
