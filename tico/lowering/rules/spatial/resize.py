"""Resizing images. ttnn.upsample takes whole scales; at others the pixels are picked by a table."""

from __future__ import annotations

from functools import reduce
from itertools import product

import numpy as np

from tico.ir import Builder, Value, ops
from tico.lowering.rules.spatial.windows import pick_pixels
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.specs import ROW_MAJOR
from tico.program.steps import DeviceTensor


def _nearest(x: Value, size: Sizes, align_corners: bool, half_pixel_centers: bool) -> list[list[int]]:
    return [ops.nearest_pixels(*sizes, align_corners, half_pixel_centers) for sizes in zip(x.static_shape[1:3], size)]


@lowers(ops.RESIZE_NEAREST_NEIGHBOR, layout=ROW_MAJOR)
def upsample(tt: Lowerer, x: Value, *, size: Sizes, **mode: bool) -> DeviceTensor:
    scales = [max(new // old, 1) for old, new in zip(x.static_shape[1:3], size)]
    repeated = [[i // scale for i in range(old * scale)] for old, scale in zip(x.static_shape[1:3], scales)]
    refuse_unless(_nearest(x, size, **mode) == repeated, "ttnn.upsample picks other pixels at this scale")
    return tt.upsample(x, scales)


@composes(ops.RESIZE_NEAREST_NEIGHBOR)
def pick_nearest(g: Builder, x: Value, *, size: Sizes, **mode: bool) -> Value:
    return pick_pixels(g, x, *np.ix_(*_nearest(x, size, **mode)))


def _neighbours(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> list[tuple[np.ndarray, ...]]:
    """On one axis: the pixels on either side of each new one, with their weights."""
    corners, half = int(align_corners and new > 1), 0.5 * half_pixel_centers
    places = np.clip((np.arange(new) + half) * (old - corners) / (new - corners) - half, 0, old - 1)
    low = np.floor(places).astype(int)
    sides = [(low, 1 - (places - low)), (np.minimum(low + 1, old - 1), places - low)]
    return [side for side in sides if side[1].any()]


@composes(ops.RESIZE_BILINEAR)
def blend_neighbours(g: Builder, x: Value, *, size: Sizes, **mode: bool) -> Value:
    """ttnn's bilinear mode has one of Circle's three ways to place pixels, whole scales only, and must fit in L1."""
    axes = [_neighbours(old, new, **mode) for old, new in zip(x.static_shape[1:3], size)]
    terms = []
    for (lines, down), (columns, across) in product(*axes):
        weights = np.tile(np.outer(down, across).reshape(-1, 1), (x.static_shape[0], 1))
        terms.append(g.mul(pick_pixels(g, x, *np.ix_(lines, columns)), g.constant(weights, x.dtype)))
    return reduce(g.add, terms)
