"""Resizing: nearest, linear and cubic, with or without antialiasing."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import fx

from tico.export.converters.promotion import overloads
from tico.export.converters.spatial.images import along, from_image, on_planes, to_image
from tico.export.registry import Converting, converts, require
from tico.ir import Builder, Dim, DType, Op, Value, ops
from tico.ir.dims import is_static
from tico.passes.core.editing import arguments, example
from tico.passes.core.resize_ops import GATHER_PIXELS, RESIZE, UPSAMPLES, picked_pixels

Interpolation = Callable[[Builder, Value], dict[int, Value]]
"""From how far a place lies past a pixel, to the weight of each neighbour by its offset from that pixel."""

_CUBIC_A = -0.75


def linear_weights(g: Builder, past: Value) -> dict[int, Value]:
    return {0: g.sub(1, past), 1: past}


def cubic_weights(g: Builder, past: Value) -> dict[int, Value]:
    """Keys' cubic convolution kernel, with PyTorch's parameter."""

    def near(t: Value) -> Value:
        return g.add(g.mul(g.mul(g.sub(g.mul(t, _CUBIC_A + 2), _CUBIC_A + 3), t), t), 1)

    def far(t: Value) -> Value:
        return g.sub(g.mul(g.add(g.mul(g.sub(g.mul(t, _CUBIC_A), 5 * _CUBIC_A), t), 8 * _CUBIC_A), t), 4 * _CUBIC_A)

    return {-1: far(g.add(past, 1)), 0: near(past), 1: near(g.sub(1, past)), 2: far(g.sub(2, past))}


def _factors(x: Value, scales: Sequence[Any]) -> list[float | None]:
    """The `vec` overloads take an optional list, and the others an optional number for each axis."""
    given = scales[0] if isinstance(scales[0], list) else scales if scales[1:] else [scales[0]] * (x.rank - 2)
    return [factor if factor and factor > 0 else None for factor in given]


def _follow_from_sizes(g: Converting, x: Value, factors: Sequence[float | None]) -> bool:
    """Whether the factors say no more than the old and new sizes do, which is all that Circle's builtins get."""
    ratios = [float(factor).as_integer_ratio() if factor else None for factor in factors]
    sides = zip(x.shape[2:], g.result.shape[2:], ratios)
    return all(not ratio or ratio[1] == 1 or old * ratio[0] == new * ratio[1] for old, new, ratio in sides)


def _builtin(g: Converting, op: Op, x: Value, **mode: bool) -> Value:
    def apply(image: Value, height: Dim | None, width: Dim | None) -> Value:
        size = (image.shape[1] if height is None else height, image.shape[2] if width is None else width)
        return image if size == image.shape[1:3] else g.op(op, image, size=size, **mode)

    return on_planes(g, x, g.result.shape[2:], apply)


@converts(RESIZE)
def resize_nearest(g: Converting, x: Value, size: list[int], half_pixel_centers: bool) -> Value:
    image = g.op(ops.RESIZE_NEAREST_NEIGHBOR, to_image(g, x), size=tuple(size), half_pixel_centers=half_pixel_centers)
    return from_image(g, image, 4)


@converts(GATHER_PIXELS)
def gather_pixels(g: Converting, x: Value, *pixels: list[int]) -> Value:
    for axis, picks in enumerate(pixels, 2):
        x = g.gather(x, g.constant(picks, DType.INT32), axis)
    return x


def _probed_pixels(g: Converting, x: Value) -> list[list[int]] | None:
    """Like `picked_pixels`, but for an upsampling in one or three dimensions."""
    if not is_static(x.shape[2:]) or len(g.call.all_input_nodes) > 1:
        return None
    fake, *rest = fx.map_arg(arguments(g.call), example)
    grid = torch.stack(torch.meshgrid(*map(torch.arange, map(int, x.shape[2:])), indexing="ij"))[None].float()
    if x.rank == 5 and is_static(x.shape) and x.shape[1] > 3 and fake.stride(1) == 1:
        grid = grid.repeat(1, 2, 1, 1, 1).contiguous(memory_format=torch.channels_last_3d)
    picked = g.call.target(grid, *rest)[0].long()  # type: ignore[operator]
    return [
        picked[axis].movedim(axis, 0).reshape(size, -1)[:, 0].tolist() for axis, size in enumerate(picked.shape[1:])
    ]


def _subsample(g: Converting, x: Value, factors: Sequence[float | None], centres: bool) -> Value:
    """A factor of 1/2, 1/4 and so on picks the same pixels however PyTorch rounds, and at any size."""
    for axis, factor in enumerate(factors, 2):
        numerator, step = float(factor or 0).as_integer_ratio()
        require(numerator == 1, "this fractional scale needs a fixed height and width")
        x = g.narrow(x, axis, step // 2 if centres else 0, g.result.shape[axis], step)
    return x


@converts(*UPSAMPLES, *overloads("upsample_nearest1d upsample_nearest3d", also="vec"))
@converts(*overloads("_upsample_nearest_exact1d _upsample_nearest_exact3d", also="vec"))
def upsample_nearest(g: Converting, x: Value, size: Any, *scales: Any) -> Value:
    """In two dimensions this gets only what LowerToResizeNearestNeighbor has left, such as dynamic sizes."""
    centres = "exact" in str(g.call.target)
    pixels = picked_pixels(g.call) if x.rank == 4 else _probed_pixels(g, x)
    if pixels is None:
        if not _follow_from_sizes(g, x, _factors(x, scales)):
            return _subsample(g, x, _factors(x, scales), centres)
    elif not x.dtype.is_float or any(
        picks != ops.nearest_pixels(int(old), len(picks), False, centres) for old, picks in zip(x.shape[2:], pixels)
    ):
        return gather_pixels(g, x, *pixels)
    return _builtin(g, ops.RESIZE_NEAREST_NEIGHBOR, x, half_pixel_centers=centres)


def _places(g: Converting, old: Dim, new: Dim, factor: float | None, align_corners: bool, dtype: DType) -> Value:
    """Where on the old axis each new pixel lies."""
    pixels = g.iota(new, dtype)
    if align_corners:
        return g.mul(pixels, g.div(g.constant(old - 1, dtype), g.clamp(g.constant(new - 1, dtype), 1, None)))
    scale = g.constant(1 / factor, dtype) if factor else g.div(g.constant(old, dtype), new)
    return g.sub(g.mul(g.add(pixels, 0.5), scale), 0.5)


def _blend(g: Converting, x: Value, axis: int, places: Value, weights: Interpolation) -> Value:
    below = g.op(ops.FLOOR, places)
    terms = []
    for offset, weight in weights(g, g.sub(places, below)).items():
        pixels = g.clamp(g.add(g.cast(below, DType.INT32), offset), 0, x.shape[axis] - 1)
        terms.append(g.mul(g.gather(x, pixels, axis), along(g, weight, axis, x.rank)))
    return reduce(g.add, terms)


def _is_stored(x: Value) -> bool:
    """Whether `x` is a weight, or a rearrangement of one."""
    while node := x.made_by(ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.CAST):
        x = node.inputs[0]
    return x.data is not None


def _resized_rows(g: Converting, rows: torch.Tensor, axis: int, corners: bool, factor: float | None) -> torch.Tensor:
    """What PyTorch's resize along `axis` makes of each row, as the columns of a matrix."""
    operator: Any = g.call.target
    size = [1, int(g.result.shape[axis])]
    return operator.overloadpacket.default(rows[None, :, None], size, corners, None, factor)[0, :, 0].T


def _by_matrices(g: Converting, x: Value, align_corners: bool, factors: Sequence[float | None]) -> Value:
    """Resize a weight by a matrix product on each side, which folds. Each matrix is an identity matrix, resized."""
    wide = g.widen(x)
    for axis in (3, 2):
        impulses = torch.eye(int(x.shape[axis]), dtype=wide.dtype.to_torch())
        matrix = _resized_rows(g, impulses, axis, align_corners, factors[axis - 2])
        wide = g.move_axis(g.op(ops.FULLY_CONNECTED, g.move_axis(wide, axis, -1), g.tensor(matrix)), -1, axis)
    return g.cast(wide, x.dtype)


def _by_windows(g: Converting, x: Value, align_corners: bool, factors: Sequence[float | None]) -> Value:
    """Gather just the pixels that PyTorch reads. The zeros of a matrix would let one NaN reach its whole plane."""
    wide = g.widen(x)
    for axis in (3, 2):
        impulses = torch.eye(int(x.shape[axis]), dtype=wide.dtype.to_torch())
        matrix, marks = (
            _resized_rows(g, rows, axis, align_corners, factors[axis - 2])
            for rows in (impulses, impulses.masked_fill(impulses == 1, math.nan))
        )
        is_read = marks.isnan()
        count = int(is_read.sum(1).max())
        # A window with fewer pixels reads its heaviest again, whose weight is shared out.
        is_own, pixels = is_read.sort(dim=1, descending=True, stable=True)
        pixels = pixels[:, :count].where(is_own[:, :count], matrix.argmax(1, keepdim=True))
        reads = torch.zeros_like(matrix).scatter_add(1, pixels, torch.ones_like(matrix))
        weights = (matrix / reads).gather(1, pixels)
        windows = g.gather(wide, g.tensor(pixels.T.int().contiguous()), axis)
        scales = g.reshape(g.tensor(weights.T.contiguous()), (count, len(matrix), *[1] * (3 - axis)))
        wide = g.reduce(ops.SUM, g.mul(windows, scales), [axis])
    return g.cast(wide, x.dtype)


def _require_floats(x: Value) -> None:
    require(x.dtype.is_float, "PyTorch resizes integers in a fixed-point arithmetic of its own; call .float() first")


@converts(*overloads("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", also="vec"))
def upsample_linear(g: Converting, x: Value, size: Any, align_corners: bool, *scales: Any) -> Value:
    _require_floats(x)
    factors = _factors(x, scales)
    if align_corners or _follow_from_sizes(g, x, factors):
        mode = {"align_corners": align_corners, "half_pixel_centers": not align_corners}
        return g.cast(_builtin(g, ops.RESIZE_BILINEAR, g.widen(x) if x.rank == 5 else x, **mode), x.dtype)
    wide = g.widen(x)
    for axis, (old, new, factor) in enumerate(zip(x.shape[2:], g.result.shape[2:], factors), 2):
        if old != new:  # PyTorch copies an axis that keeps its size, whatever the factor
            places = g.clamp(_places(g, old, new, factor, False, wide.dtype), 0, None)
            if not is_static((old, new)):
                places = g.select(g.equal(g.constant(old, DType.INT32), new), g.iota(new, wide.dtype), places)
            wide = _blend(g, wide, axis, places, linear_weights)
    return g.cast(wide, x.dtype)


@converts(*overloads("upsample_bicubic2d", also="vec"))
def upsample_cubic(g: Converting, x: Value, size: Any, align_corners: bool, *scales: Any) -> Value:
    _require_floats(x)
    factors = _factors(x, scales)
    if _is_stored(x) and is_static(g.result.shape):  # a position table; products fold into a constant
        return _by_matrices(g, x, align_corners, factors)
    wide = g.widen(x)
    for axis in (3, 2):
        places = _places(g, x.shape[axis], g.result.shape[axis], factors[axis - 2], align_corners, wide.dtype)
        wide = _blend(g, wide, axis, places, cubic_weights)
    return g.cast(wide, x.dtype)


@converts(*overloads("_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa?", also="vec"))
def upsample_antialiased(g: Converting, x: Value, size: Any, align_corners: bool, *scales: Any) -> Value:
    _require_floats(x)
    require(is_static(x.shape[2:] + g.result.shape[2:]), "antialiasing needs a fixed height and width")
    return (_by_matrices if _is_stored(x) else _by_windows)(g, x, align_corners, _factors(x, scales))
