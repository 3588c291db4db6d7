"""What the rules of convolutions and pools share."""

from __future__ import annotations

import math

import numpy as np

from tico.ir import Builder, DType, Value
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.program.sharding import Window
from tico.program.specs import FLOAT32, ROW_MAJOR
from tico.program.steps import DeviceTensor

Padding = tuple[tuple[int, int], ...]


def window_of(tt: Lowerer, x: Value, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Padding) -> Window:
    itemsize = 4 if tt.format(x) is FLOAT32 else 2
    geometry = tuple(kernel), tuple(stride), tuple(dilation), padding
    return Window(x.static_shape, tt.result.static_shape, *geometry, itemsize, tt.target)


def image_for(tt: Lowerer, x: Value, window: Window, need: int | None) -> DeviceTensor:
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
    return pick_rows(g, x, channels, places)


def _tap_places(window: Window) -> np.ndarray:
    """For each tap of the kernel and each pixel of the result, the number of a pixel in the padded images."""
    height, width = (size + sum(pair) for size, pair in zip(window.image[1:3], window.padding))
    down, across, image, line, column = np.ix_(*map(range, (*window.kernel, *window.result[:3])))
    lines = image * height + line * window.stride[0] + down * window.dilation[0]
    places = lines * width + column * window.stride[1] + across * window.dilation[1]
    return places.reshape(math.prod(window.kernel), -1)


def taps(g: Builder, x: Value, window: Window) -> Value:
    """What each tap of the kernel sees, as [KH * KW, pixels of the result, C]."""
    places = _tap_places(window)
    picked = pick_rows(g, pad_image(g, x, window.padding), window.image[3], places)
    return g.reshape(picked, (*places.shape, -1))


def unrolled(g: Builder, x: Value, window: Window, groups: int) -> Value:
    """Each window as a row: [groups, pixels of the result, KH * KW * C / groups]."""
    places = _tap_places(window).T * groups + np.arange(groups).reshape(-1, 1, 1)
    picked = pick_rows(g, pad_image(g, x, window.padding), window.image[3] // groups, places)
    return g.reshape(picked, (*places.shape[:2], -1))


def pick_rows(g: Builder, x: Value, width: int, places: np.ndarray) -> Value:
    return g.gather(g.reshape(x, (-1, width)), g.constant(places.reshape(-1), DType.INT32), 0)
