"""What the rules of convolutions and pools share."""

from __future__ import annotations

import numpy as np

from tico.ir import Builder, DType, Value
from tico.lowering import l1
from tico.lowering.lowerer import Lowerer, Sizes
from tico.lowering.program import DeviceTensor
from tico.lowering.specs import FLOAT32, ROW_MAJOR

Padding = tuple[tuple[int, int], ...]


def window_of(tt: Lowerer, x: Value, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Padding) -> l1.Window:
    itemsize = 4 if tt.format(x) is FLOAT32 else 2
    geometry = tuple(kernel), tuple(stride), tuple(dilation), padding
    return l1.Window(x.static_shape, tt.result.static_shape, *geometry, itemsize, tt.arch)


def image_for(tt: Lowerer, x: Value, window: l1.Window, need: int | None) -> DeviceTensor:
    """`x` flattened, with `need` bytes of L1 free. With None, it is in DRAM and all of L1 is free."""
    held = tt.held(x)
    if need is None:
        tt.spill()
    else:
        tt.make_room(need, keep=held)
    return tt.get(x, held[0].layout if held else ROW_MAJOR, shape=window.flat_image, sharded=need is not None)


def pad_image(g: Builder, x: Value, padding: Padding, value: float = 0) -> Value:
    return g.pad(x, ((0, 0), *padding, (0, 0)), value)


def pick_pixels(g: Builder, x: Value, lines: np.ndarray, columns: np.ndarray) -> Value:
    """The pixels of each image at these coordinates, which broadcast, as [images * coordinates, C]."""
    batch, height, width, channels = x.static_shape
    places = (lines * width + columns).reshape(1, -1) + np.arange(batch).reshape(-1, 1) * height * width
    return g.gather(g.reshape(x, (-1, channels)), g.constant(places.reshape(-1), DType.INT32), 0)


def taps(g: Builder, x: Value, window: l1.Window, pad_value: float = 0) -> Value:
    """What each tap of the kernel sees, as [KH * KW, pixels of the result, C]."""
    padded = pad_image(g, x, window.padding, pad_value)
    batch, height, width, channels = padded.static_shape
    down, across, image, line, column = np.ix_(*map(range, (*window.kernel, *window.result[:3])))
    lines = image * height + line * window.stride[0] + down * window.dilation[0]
    columns = column * window.stride[1] + across * window.dilation[1]
    picked = pick_pixels(g, g.reshape(padded, (1, batch * height, width, channels)), lines, columns)
    return g.reshape(picked, (window.kernel[0] * window.kernel[1], -1, channels))
