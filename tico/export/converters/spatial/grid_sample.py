"""`F.grid_sample`: a weighted sum of gathers from the flattened image."""

import itertools
from functools import reduce

from tico.export.converters.spatial.resize import cubic_weights, linear_weights
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Dim, DType, Value, ops
from tico.ir.dims import maximum, product

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _in_pixels(g: Converting, coordinate: Value, size: Dim, align_corners: bool) -> Value:
    half = g.mul(g.constant(size - align_corners, coordinate.dtype), 0.5)
    scaled = g.mul(g.add(coordinate, 1), half)
    return scaled if align_corners else g.sub(scaled, 0.5)


def _brought_inside(g: Converting, place: Value, size: Dim, padding: int, align_corners: bool) -> Value:
    if padding == _REFLECTION:
        edge, period = (0 if align_corners else -0.5), maximum(2 * (size - align_corners), 1)
        phase = g.binary(ops.FLOOR_MOD, g.op(ops.ABS, g.sub(place, edge)), period)
        place = g.add(g.binary(ops.MINIMUM, phase, g.sub(period, phase)), edge)
    if padding == _ZEROS:
        return place
    return g.clamp(g.select(g.greater(place, 0), place, 0), None, size - 1)  # a NaN goes to 0


def _taps(
    g: Converting, coordinate: Value, size: Dim, mode: int, padding: int, align_corners: bool
) -> list[tuple[Value, Value | None]]:
    """On one axis, the pixels to read and their weights. With zeros around it, the image starts at 1."""
    place = _in_pixels(g, coordinate, size, align_corners)
    if mode != _BICUBIC:
        place = _brought_inside(g, place, size, padding, align_corners)

    def index(pixel: Value) -> Value:
        if padding == _ZEROS:
            pixel = g.clamp(g.select(g.greater(pixel, -1), g.add(pixel, 1), 0), None, size + 1)
        else:
            pixel = _brought_inside(g, pixel, size, padding if mode == _BICUBIC else _BORDER, align_corners)
        return g.cast(pixel, DType.INT32)

    if mode == _NEAREST:
        return [(index(g.op(ops.ROUND, place)), None)]
    below = g.op(ops.FLOOR, place)
    weights = (linear_weights if mode == _BILINEAR else cubic_weights)(g, g.sub(place, below))
    return [(index(g.add(below, offset)), weight) for offset, weight in weights.items()]


@converts(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(g: Converting, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    require(x.dtype.is_float and mode in range(3) and padding in range(3), "it takes floats, and a known mode")
    batch, channels, *sizes = x.shape
    image = g.move_axis(g.widen(x), 1, -1)
    if padding == _ZEROS:
        image = g.pad(image, [(0, 0), *[(1, 1)] * len(sizes), (0, 0)])
    pixels = g.reshape(image, (batch, product(image.shape[1:-1]), channels))
    points = g.reshape(g.widen(grid), (batch, product(grid.shape[1:-1]), len(sizes)))
    axes = []
    for axis, size in enumerate(sizes):
        coordinate = g.narrow(points, 2, len(sizes) - 1 - axis, 1)  # the grid lists the width first
        stride = product(image.shape[axis + 2 : -1])
        taps = _taps(g, coordinate, size, mode, padding, align_corners)
        axes.append([(g.mul(index, stride), weight) for index, weight in taps])
    terms = []
    for corner in itertools.product(*axes):
        offsets, weights = zip(*corner)
        picked = g.op(ops.GATHER, pixels, g.squeeze(reduce(g.add, offsets), 2), axis=1, batch_dims=1)
        terms.append(picked if mode == _NEAREST else g.mul(picked, reduce(g.mul, weights)))
    total = g.reshape(reduce(g.add, terms), (*grid.shape[:-1], channels))
    return g.cast(g.move_axis(total, -1, 1), x.dtype)
