"""Convolutions and pools whose padding is neither SAME nor VALID, and pools with dilation."""

import math
from functools import reduce
from typing import Any

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.decompositions.registry import DecompositionBuilder, decomposition_of
from tico.ir.dims import maximum
from tico.ir.graph import Value
from tico.ir.ops.movement import Padding
from tico.ir.ops.spatial import Ints, padding_mode


def _pad_image(g: Builder, x: Value, padding: Padding, value: float = 0) -> Value:
    return g.pad(x, ((0, 0), *padding, (0, 0)), value)


@decomposition_of(ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.CONV_3D)
def convolution(g: DecompositionBuilder, x: Value, *weights: Value, padding: Padding, **attrs: Any) -> Value | None:
    if padding_mode(g.decomposed):
        return None
    return g.clone_with(g.decomposed, _pad_image(g, x, padding), *weights, padding=((0, 0),) * len(padding))


@decomposition_of(ops.TRANSPOSE_CONV)
def transpose_conv(
    g: DecompositionBuilder, x: Value, weight: Value, bias: Value, *, stride: Ints, padding: Padding, activation: str
) -> Value | None:
    if padding == ops.NO_PADDING:
        return None
    # Rows past the full result hold only the bias, which is what more input rows of zeros give.
    extra = tuple((0, (maximum(-after, 0) + step - 1) // step) for (_, after), step in zip(padding, stride))
    full = g.op(ops.TRANSPOSE_CONV, _pad_image(g, x, extra), weight, bias, stride=stride, activation=activation)
    return g.slice(full, (0, padding[0][0], padding[1][0], 0), g.decomposed.output.shape)


@decomposition_of(ops.MAX_POOL_2D)
def max_pool(
    g: DecompositionBuilder, x: Value, *, kernel: Ints, stride: Ints, dilation: Ints, padding: Padding
) -> Value | None:
    if dilation == (1, 1) and padding_mode(g.decomposed):
        return None
    x = _pad_image(g, x, padding, -math.inf)
    if dilation == (1, 1):
        return g.op(ops.MAX_POOL_2D, x, kernel=kernel, stride=stride)
    for axis, taps, step, gap in zip((1, 2), kernel, stride, dilation):
        shifted = [g.narrow(x, axis, tap * gap, g.decomposed.output.shape[axis], step) for tap in range(taps)]
        x = reduce(lambda a, b: g.binary(ops.MAXIMUM, a, b), shifted)
    return x


@decomposition_of(ops.AVERAGE_POOL_2D)
def average_pool(g: DecompositionBuilder, x: Value, *, kernel: Ints, stride: Ints, padding: Padding) -> Value | None:
    """Average with the padding counted, then divide by the share of each window that was image."""
    if padding_mode(g.decomposed):
        return None
    wide = g.widen(x)
    total, share = (
        g.op(ops.AVERAGE_POOL_2D, _pad_image(g, image, padding), kernel=kernel, stride=stride)
        for image in (wide, g.full((1, *x.shape[1:3], 1), 1, wide.dtype))
    )
    return g.cast(g.div(total, share), x.dtype)
