"""Convolutions, pools and resizing, all channels-last.

Padding is explicit: a pair for each spatial axis. Circle only knows SAME and VALID, so a file decomposes the rest.
"""

import numpy as np

from tico.ir.dims import Dim, Shape, ceildiv, maximum, surely_at_most
from tico.ir.dtypes import Type
from tico.ir.graph import Node, Value
from tico.ir.ops.declare import builtin, common_dtype, declare, expect, expect_activation
from tico.ir.ops.movement import Padding

Ints = tuple[int, ...]
NO_PADDING: Padding = ((0, 0), (0, 0))


def _windows(x: Value, kernel: Shape, stride: Ints, dilation: Ints, padding: Padding) -> Shape:
    """The batch, and how many windows fit on each spatial axis."""
    expect(x.rank - 2 == len(kernel) == len(stride) == len(dilation) == len(padding), "the ranks differ")
    expect(all(n > 0 for n in (*kernel, *stride, *dilation)), "kernel, stride and dilation are positive")
    expect(not any(surely_at_most(n, -1) for pair in padding for n in pair), "the padding is negative")
    counts = [
        (size + before + after - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, gap, (before, after) in zip(x.shape[1:], kernel, stride, dilation, padding)
    ]
    expect(not any(surely_at_most(n, 0) for n in counts), "the kernel is larger than the input")
    return (x.shape[0], *counts)


def _convolved(x: Value, weight: Value, bias: Value, shape: Shape, channels: Dim, activation: str) -> Type:
    expect_activation(activation)
    expect(x.dtype.is_float and bias.shape == (channels,), "it takes floats, and a bias for each output channel")
    return Type((*shape, channels), common_dtype(x, weight, bias))


@builtin
def CONV_2D(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    stride: Ints = (1, 1),
    dilation: Ints = (1, 1),
    padding: Padding = NO_PADDING,
    activation: str = "NONE",
) -> Type:
    """x [N, H, W, C], weight [O, KH, KW, C / groups], bias [O]."""
    expect(x.rank == weight.rank == 4 and weight.shape[3] != 0, "it takes rank 4")
    groups = x.shape[3] // weight.shape[3]
    expect(groups and x.shape[3] % weight.shape[3] == 0 and weight.shape[0] % groups == 0, "the channels do not fit")
    shape = _windows(x, weight.shape[1:3], stride, dilation, padding)
    return _convolved(x, weight, bias, shape, weight.shape[0], activation)


@builtin
def DEPTHWISE_CONV_2D(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    stride: Ints = (1, 1),
    dilation: Ints = (1, 1),
    padding: Padding = NO_PADDING,
    activation: str = "NONE",
) -> Type:
    """x [N, H, W, C], weight [1, KH, KW, C * multiplier], bias [C * multiplier]."""
    expect(x.rank == weight.rank == 4 and weight.shape[0] == 1, "it takes rank 4")
    expect(x.shape[3] != 0 and weight.shape[3] % x.shape[3] == 0, "the channels do not fit")
    shape = _windows(x, weight.shape[1:3], stride, dilation, padding)
    return _convolved(x, weight, bias, shape, weight.shape[3], activation)


@builtin
def CONV_3D(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    stride: Ints = (1, 1, 1),
    dilation: Ints = (1, 1, 1),
    padding: Padding = ((0, 0),) * 3,
    activation: str = "NONE",
) -> Type:
    """x [N, D, H, W, C], weight [KD, KH, KW, C, O], bias [O]. No groups."""
    expect(x.rank == weight.rank == 5 and x.shape[4] == weight.shape[3], "the weight does not fit")
    shape = _windows(x, weight.shape[:3], stride, dilation, padding)
    return _convolved(x, weight, bias, shape, weight.shape[4], activation)


@builtin
def TRANSPOSE_CONV(
    x: Value,
    weight: Value,
    bias: Value,
    *,
    stride: Ints = (1, 1),
    padding: Padding = NO_PADDING,
    activation: str = "NONE",
) -> Type:
    """x [N, H, W, C], weight [O, KH, KW, C], bias [O]. No groups and no dilation.

    The full result is (H - 1) * stride + KH high, and `padding` is cut off it. A negative amount after it, which
    is what PyTorch's `output_padding` can come to, adds rows that hold only the bias.
    """
    expect(x.rank == weight.rank == 4 and x.shape[3] == weight.shape[3], "the weight does not fit")
    expect(len(stride) == len(padding) == 2 and min(stride) > 0, "it needs two positive strides")
    sizes = [
        (size - 1) * step + taps - before - after
        for size, taps, step, (before, after) in zip(x.shape[1:3], weight.shape[1:3], stride, padding)
    ]
    expect(not any(surely_at_most(n, -1) for n in (*sizes, padding[0][0], padding[1][0])), "the padding does not fit")
    return _convolved(x, weight, bias, (x.shape[0], *sizes), weight.shape[0], activation)


@builtin
def MAX_POOL_2D(
    x: Value, *, kernel: Ints, stride: Ints, dilation: Ints = (1, 1), padding: Padding = NO_PADDING
) -> Type:
    """Padding counts as -inf. PyTorch's `ceil_mode` is converted to more padding at the end."""
    expect(x.dtype.is_float, "it takes floats")
    return Type((*_windows(x, kernel, stride, dilation, padding), x.shape[-1]), x.dtype)


@builtin
def AVERAGE_POOL_2D(x: Value, *, kernel: Ints, stride: Ints, padding: Padding = NO_PADDING) -> Type:
    """The padding is never counted. PyTorch's `count_include_pad` is converted to a PAD before the pool."""
    expect(x.dtype.is_float, "it takes floats")
    return Type((*_windows(x, kernel, stride, (1, 1), padding), x.shape[-1]), x.dtype)


def same_padding(sizes: Shape, kernel: Shape, stride: Ints, dilation: Ints) -> Padding:
    """Circle's SAME padding: enough for ceil(size / stride) windows. An odd pixel goes at the end."""
    totals = [
        maximum((ceildiv(size, step) - 1) * step + gap * (taps - 1) + 1 - size, 0)
        for size, taps, step, gap in zip(sizes, kernel, stride, dilation)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def kernel_of(weight: Value) -> Shape:
    return weight.shape[:3] if weight.rank == 5 else weight.shape[1:3]


def padding_mode(node: Node) -> str | None:
    """Circle's name for the padding of a convolution or pool, if it has one."""
    padding = node.attrs["padding"]
    if all(pair == (0, 0) for pair in padding):
        return "VALID"
    kernel = node.attrs.get("kernel") or kernel_of(node.inputs[1])
    same = same_padding(node.inputs[0].shape[1:], kernel, node.attrs["stride"], node.attrs.get("dilation", (1, 1)))
    return "SAME" if padding == same else None


def _resize(x: Value, *, size: Shape, align_corners: bool = False, half_pixel_centers: bool = False) -> Type:
    expect(x.rank == 4 and len(size) == 2 and not any(surely_at_most(n, 0) for n in size), "it resizes images")
    expect(not (align_corners and half_pixel_centers), "the two modes exclude each other")
    return Type((x.shape[0], *size, x.shape[3]), x.dtype)


RESIZE_NEAREST_NEIGHBOR = declare("RESIZE_NEAREST_NEIGHBOR", _resize)
RESIZE_BILINEAR = declare("RESIZE_BILINEAR", _resize)


def nearest_pixels(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> list[int]:
    """The pixels that RESIZE_NEAREST_NEIGHBOR picks on one axis, with Circle's float32 rounding."""
    corners = int(align_corners and new > 1)
    scale = np.float32(old - corners) / np.float32(new - corners)
    places = (np.arange(new, dtype=np.float32) + np.float32(0.5 * half_pixel_centers)) * scale
    picked = np.floor(places.astype(np.float64) + 0.5) if align_corners else np.floor(places)
    return np.minimum(picked, old - 1).astype(int).tolist()
