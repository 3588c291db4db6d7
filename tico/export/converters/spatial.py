"""Convolutions, pools and resizing. Each goes between two transposes, which the rewrites then cancel."""

from typing import Any

from tico.export.registry import Converting, aten, converts, require
from tico.ir import DType, Value, ops
from tico.ir.dims import maximum
from tico.passes._resize_ops import GATHER_PIXELS, RESIZE, UPSAMPLES, picked_pixels


def per_axis(numbers: list[int], count: int) -> tuple[int, ...]:
    return tuple(numbers * count if len(numbers) == 1 else numbers)


def to_image(g: Converting, x: Value) -> Value:
    """[N, C, H, W] as [N, H, W, C], and [N, C, L] as [N, 1, L, C]."""
    x = g.move_axis(x, 1, -1)
    return g.unsqueeze(x, 1) if x.rank == 3 else x


def from_image(g: Converting, x: Value, rank: int) -> Value:
    return g.move_axis(g.squeeze(x, 1) if rank == 3 else x, -1, 1)


@converts(aten.convolution.default)
def convolution(
    g: Converting,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    count = x.rank - 2
    require(
        count <= 2 and (not transposed or (groups == 1 and max(dilation) == 1)),
        "this kind of convolution is not supported",
    )
    steps, gaps = ((1, *per_axis(numbers, count))[-2:] for numbers in (stride, dilation))
    pads, extra = ((0, *per_axis(numbers, count))[-2:] for numbers in (padding, output_padding))
    image, bias = to_image(g, x), bias or g.constant([0] * int(g.result.shape[1]), x.dtype)
    if transposed:
        cut = tuple((pad, pad - more) for pad, more in zip(pads, extra))
        kernel = to_image(g, g.move_axis(weight, 0, 1))
        return from_image(g, g.op(ops.TRANSPOSE_CONV, image, kernel, bias, stride=steps, padding=cut), x.rank)
    attrs: dict[str, Any] = {"stride": steps, "dilation": gaps, "padding": tuple(zip(pads, pads))}
    if groups > 1 and weight.shape[1] == 1:
        kernel = g.transpose(to_image(g, weight), (3, 1, 2, 0))
        return from_image(g, g.op(ops.DEPTHWISE_CONV_2D, image, kernel, bias, **attrs), x.rank)
    return from_image(g, g.op(ops.CONV_2D, image, to_image(g, weight), bias, **attrs), x.rank)


@converts(aten.max_pool2d.default)
def max_pool2d(
    g: Converting,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Value:
    taps, steps, pads, gaps = (per_axis(numbers, 2) for numbers in (kernel, stride or kernel, padding, dilation))
    pairs = tuple(
        (pad, maximum((new - 1) * step + gap * (n - 1) + 1 - old - pad, pad) if ceil_mode else pad)
        for old, new, n, step, pad, gap in zip(x.shape[-2:], g.result.shape[-2:], taps, steps, pads, gaps)
    )
    image = g.op(ops.MAX_POOL_2D, to_image(g, g.at_rank(x, 4)), kernel=taps, stride=steps, dilation=gaps, padding=pairs)
    return g.reshape(from_image(g, image, 4), g.result.shape)


@converts(RESIZE)
def resize_nearest(g: Converting, x: Value, size: list[int], half_pixel_centers: bool) -> Value:
    image = g.op(ops.RESIZE_NEAREST_NEIGHBOR, to_image(g, x), size=tuple(size), half_pixel_centers=half_pixel_centers)
    return from_image(g, image, 4)


@converts(GATHER_PIXELS)
def gather_pixels(g: Converting, x: Value, rows: list[int], columns: list[int]) -> Value:
    return g.gather(g.gather(x, g.constant(rows, DType.INT32), 2), g.constant(columns, DType.INT32), 3)


@converts(*UPSAMPLES)
def upsample_nearest(g: Converting, x: Value, size: Any, *scales: Any) -> Value:
    """What the pass has left: dynamic sizes, or everything if it is switched off."""
    if pixels := picked_pixels(g.call):
        return gather_pixels(g, x, *pixels)
    factors = scales[0] if isinstance(scales[0], list) else scales
    require(all(f is None or f == int(f) for f in factors), "a fractional scale needs a fixed height and width")
    return resize_nearest(g, x, list(g.result.shape[2:]), "exact" in g.source.op)
