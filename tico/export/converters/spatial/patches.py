"""Between images and their patches: unfold, fold and pixel shuffle."""

from collections.abc import Sequence
from functools import reduce

from tico.export.converters.spatial.images import (
    crop,
    from_image,
    gather_table,
    pad_or_crop,
    per_axis,
    spread,
    to_image,
)
from tico.export.registry import Converting, aten, converts
from tico.ir import Dim, DType, Value
from tico.ir.dims import product


def _window_count(size: Dim, taps: Dim, step: int, gap: int) -> Dim:
    return (size - gap * (taps - 1) - 1) // step + 1


def patches(g: Converting, x: Value, kernel: Sequence[Dim], stride: Sequence[int], dilation: Sequence[int]) -> Value:
    """[N, C, *sizes] as [N, C * taps, *windows]."""
    batch, channels = x.shape[:2]
    x = g.reshape(x, (batch * channels, *x.shape[2:]))
    for axis, (taps, step, gap) in enumerate(zip(kernel, stride, dilation), 1):
        starts = g.mul(g.iota(_window_count(x.shape[axis], taps, step, gap)), step)
        table = g.add(g.unsqueeze(g.mul(g.iota(taps), gap), 1), starts)
        x = g.move_axis(gather_table(g, x, table, axis), axis, 1)
        x = g.reshape(x, (x.shape[0] * taps, *x.shape[2:]))
    return g.reshape(x, (batch, channels * product(kernel), *x.shape[1:]))


@converts(aten.im2col.default)
def im2col(
    g: Converting, x: Value, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Value:
    padded = pad_or_crop(g, g.at_rank(x, 4), [(pad, pad) for pad in per_axis(padding, 2)])
    return g.reshape(patches(g, padded, *(per_axis(item, 2) for item in (kernel, stride, dilation))), g.result.shape)


@converts(aten.col2im.default)
def col2im(
    g: Converting,
    x: Value,
    size: list[Dim],
    kernel: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Value:
    """One axis at a time, each tap is spread out to its pixels and the taps are summed."""
    taps, gaps, pads, steps = (per_axis(item, 2) for item in (kernel, dilation, padding, stride))
    padded = [side + 2 * pad for side, pad in zip(g.result.shape[-2:], pads)]
    windows = list(map(_window_count, padded, taps, steps, gaps))
    planes = product(g.result.shape[:-2])
    total = g.cast(x, DType.INT32) if x.dtype is DType.BOOL else x
    total = g.reshape(total, (planes, *taps, *windows))
    for side in (1, 0):
        parts = []
        for tap in range(taps[side]):
            part = g.squeeze(g.narrow(total, 1 + side, tap, 1), 1 + side)
            part = spread(g, part, part.rank - 2 + side, steps[side])
            shift = tap * gaps[side]
            pair = (shift, padded[side] - shift - part.shape[side - 2])
            parts.append(pad_or_crop(g, part, [pair] if side else [pair, (0, 0)]))
        total = reduce(g.add, parts)
    return g.cast(g.reshape(crop(g, total, [(-pad, -pad) for pad in pads]), g.result.shape), x.dtype)


def _as_image(g: Converting, x: Value) -> Value:
    return to_image(g, g.reshape(x, (product(x.shape[:-3]), *x.shape[-3:])))


def _as_result(g: Converting, x: Value) -> Value:
    *batch, channels, height, width = g.result.shape
    return g.reshape(from_image(g, g.reshape(x, (product(batch), height, width, channels)), 4), g.result.shape)


@converts(aten.pixel_shuffle.default)
def pixel_shuffle(g: Converting, x: Value, factor: int) -> Value:
    image = _as_image(g, x)
    batch, height, width, _ = image.shape
    blocks = g.reshape(image, (batch * height, width, g.result.shape[-3], factor, factor))
    return _as_result(g, g.transpose(blocks, (0, 3, 1, 4, 2)))


@converts(aten.pixel_unshuffle.default)
def pixel_unshuffle(g: Converting, x: Value, factor: int) -> Value:
    image, (height, width) = _as_image(g, x), g.result.shape[-2:]
    blocks = g.reshape(image, (image.shape[0] * height, factor, width, factor, image.shape[3]))
    return _as_result(g, g.transpose(blocks, (0, 2, 4, 1, 3)))
