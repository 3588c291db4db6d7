"""Convolutions in one, two and three dimensions."""

from functools import reduce
from typing import Any

from tico.export.converters.spatial.images import (
    Pairs,
    along,
    from_image,
    pad_or_crop,
    per_axis,
    positive,
    spread,
    to_image,
)
from tico.export.converters.spatial.patches import patches
from tico.export.registry import Converting, aten, converts
from tico.ir import Value, ops
from tico.ir.dims import product

Ints = tuple[int, ...]


def _planar(g: Converting, image: Value, weight: Value, bias: Value, groups: int, **attrs: Any) -> Value:
    """`image` is NHWC, and `weight` in PyTorch's order."""
    if groups > 1 and weight.shape[1] == 1:
        return g.op(ops.DEPTHWISE_CONV_2D, image, g.transpose(to_image(g, weight), (3, 1, 2, 0)), bias, **attrs)
    return g.op(ops.CONV_2D, image, to_image(g, weight), bias, **attrs)


def _by_depth(
    g: Converting, volume: Value, weight: Value, bias: Value, groups: int, stride: Ints, dilation: Ints, padding: Pairs
) -> Value:
    """CONV_3D has no groups, so each layer of the kernel is a CONV_2D with the depth in the batch."""
    volume = g.pad(g.widen(volume), [(0, 0), padding[0], (0, 0), (0, 0), (0, 0)])
    batch, depth = volume.shape[0], g.result.shape[-3]
    attrs = {"stride": stride[1:], "dilation": dilation[1:], "padding": tuple(padding[1:])}
    layers = []
    for tap in range(weight.shape[2]):
        planes = g.narrow(volume, 1, tap * dilation[0], depth, stride[0])
        image = g.reshape(planes, (batch * depth, *planes.shape[2:]))
        kernel = g.widen(g.squeeze(g.narrow(weight, 2, tap, 1), 2))
        shift = _zeros(g, volume) if tap else g.widen(bias)
        layers.append(_planar(g, image, kernel, shift, groups, **attrs))
    total = g.cast(reduce(g.add, layers), weight.dtype)
    return g.reshape(total, (batch, depth, *total.shape[1:]))


def _of_integers(g: Converting, x: Value, weight: Value, groups: int, stride: Ints, dilation: Ints) -> Value:
    """Circle's convolutions take floats, so this is a product with the patches."""
    columns = patches(g, x, weight.shape[2:], stride, dilation)
    batch, inner, windows = x.shape[0], product(weight.shape[1:]), columns.shape[2:]
    rows = g.reshape(weight, (groups, weight.shape[0] // groups, inner))
    result = g.matmul(rows, g.reshape(columns, (batch, groups, inner, product(windows))))
    return g.reshape(result, (batch, weight.shape[0], *windows))


def _zeros(g: Converting, like: Value) -> Value:
    """A bias that changes nothing."""
    channels = g.result.shape[1 - like.rank]
    return g.constant([0] * int(channels), like.dtype)


def _forward(
    g: Converting, x: Value, weight: Value, bias: Value, groups: int, stride: Ints, dilation: Ints, padding: Pairs
) -> Value:
    if not x.dtype.is_float:
        result = _of_integers(g, pad_or_crop(g, x, padding), weight, groups, stride, dilation)
        return g.add(result, along(g, bias, 1, x.rank))
    if positive(padding) != tuple(padding):
        x, padding = pad_or_crop(g, x, padding), [(0, 0)] * len(padding)
    if x.rank == 3:
        stride, dilation, padding = (1, *stride), (1, *dilation), [(0, 0), *padding]
    image = to_image(g, x)
    attrs: dict[str, Any] = {"stride": stride, "dilation": dilation, "padding": tuple(padding)}
    if x.rank < 5:
        image = _planar(g, image, weight, bias, groups, **attrs)
    elif groups == 1:
        image = g.op(ops.CONV_3D, image, g.transpose(weight, (2, 3, 4, 1, 0)), bias, **attrs)
    else:
        image = _by_depth(g, image, weight, bias, groups, **attrs)
    return from_image(g, image, x.rank)


def _transposed(
    g: Converting, x: Value, weight: Value, bias: Value, groups: int, stride: Ints, dilation: Ints, cuts: Pairs
) -> Value:
    if x.rank < 5 and groups == 1 and max(dilation) == 1 and x.dtype.is_float:
        operands = to_image(g, x), to_image(g, g.move_axis(weight, 0, 1)), bias
        image = g.op(ops.TRANSPOSE_CONV, *operands, stride=(1, *stride)[-2:], padding=((0, 0), *cuts)[-2:])
        return from_image(g, image, x.rank)
    # Where TRANSPOSE_CONV cannot do it, use a plain convolution of the spread-out input with the mirrored kernel.
    inputs, outputs, *kernel = weight.shape
    grouped = g.reshape(weight, (groups, inputs // groups, outputs, product(kernel)))
    mirrored = g.op(ops.REVERSE_V2, g.move_axis(grouped, 1, 2), axis=3)
    weight = g.reshape(mirrored, (groups * outputs, inputs // groups, *kernel))
    padding = []
    for axis, (taps, step, gap, (before, after)) in enumerate(zip(kernel, stride, dilation, cuts), 2):
        x, reach = spread(g, x, axis, step), gap * (taps - 1)
        padding.append((reach - before, reach - after - (step - 1)))
    return _forward(g, x, weight, bias, groups, (1,) * len(stride), dilation, padding)


@converts(aten.convolution.default, aten._convolution.default)
def convolution(
    g: Converting,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *cudnn_switches: bool,
) -> Value:
    count = weight.rank - 2
    steps, gaps = per_axis(stride, count), per_axis(dilation, count)
    pairs: Pairs
    if isinstance(padding, str):
        totals = [gap * (taps - 1) if padding == "same" else 0 for taps, gap in zip(weight.shape[2:], gaps)]
        pairs = [(total // 2, total - total // 2) for total in totals]
    else:
        extra = per_axis(output_padding if transposed else 0, count)
        pairs = [(pad, pad - more) for pad, more in zip(per_axis(padding, count), extra)]
    convolve = _transposed if transposed else _forward
    result = convolve(g, g.at_rank(x, weight.rank), weight, bias or _zeros(g, weight), groups, steps, gaps, pairs)
    return g.reshape(result, result.shape[weight.rank - x.rank :])


@converts(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
@converts(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def conv(
    g: Converting,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, False, [0], groups)


@converts(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
def conv_transpose(
    g: Converting,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, True, output_padding, groups)
