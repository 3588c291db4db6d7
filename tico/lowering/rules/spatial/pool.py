"""Pools. Like convolutions they stay in L1 where they fit, and ttnn slices them from DRAM where not."""

from __future__ import annotations

import math
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np

from tico.ir import Builder, Op, Value, ops
from tico.lowering.rules.axes import around
from tico.lowering.rules.spatial.parts import by_images, live_taps, most_images, trimmed
from tico.lowering.rules.spatial.windows import Padding, image_for, pad_image, window_of
from tico.lowering.select.l1 import possible_shards
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import lowers
from tico.program.calls import refuse_unless
from tico.program.calls.conv import averages_fit, pools_into_tiles, window_counts
from tico.program.sharding import BLOCK, HEIGHT, POOL_BUFFERS, Window
from tico.program.specs import BFLOAT16, ROW_MAJOR, TILE
from tico.program.steps import DeviceTensor

_MOST_TAPS = 4
_REDUCTIONS = {ops.ADD: ops.SUM, ops.MAXIMUM: ops.REDUCE_MAX}


@lowers(ops.MAX_POOL_2D, layout=ROW_MAJOR, sharded=True)
def max_pool(tt: Lowerer, x: Value, **geometry: Any) -> DeviceTensor | Value:
    window = window_of(tt, x, **geometry)
    if _is_global(window):
        return tt.g.reduce(ops.REDUCE_MAX, x, (1, 2))
    return _pool(tt, "ttnn.max_pool2d", x, window, list(window.dilation))


@lowers(ops.AVERAGE_POOL_2D, layout=ROW_MAJOR, sharded=True)
def average_pool(tt: Lowerer, x: Value, *, kernel: Sizes, stride: Sizes, padding: Padding) -> DeviceTensor | Value:
    window = window_of(tt, x, kernel, stride, (1, 1), padding)
    if _is_global(window):
        return tt.g.reduce(ops.MEAN, x, (1, 2))
    counted = _counted_padding(x, window)
    if counted:
        x = counted[0]
        window = window_of(tt, x, kernel, stride, (1, 1), counted[1])
    fits = averages_fit(window.image[3], kernel, tt.formats.compute)
    config = tt.formats.compute if fits else tt.formats.narrow_compute
    return _pool(tt, "ttnn.avg_pool2d", x, window, count_include_pad=bool(counted), compute_kernel_config=config)


@lowers(ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D, sharded=True)
def without_dead_taps(tt: Lowerer, x: Value, **geometry: Any) -> Value:
    """A window that is wider than its image is cut down to it."""
    window = window_of(tt, x, **{"dilation": (1, 1), **geometry})
    kernel = tuple(map(len, live_taps(window)))
    refuse_unless(kernel != window.kernel, "every tap sees the image")
    image, changes = trimmed(tt.g, x, window)
    return tt.g.clone_with(tt.node, image, kernel=kernel, **{name: changes[name] for name in geometry.keys() & changes})


@lowers(ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D, sharded=True)
def on_fewer_images(tt: Lowerer, x: Value, **geometry: Any) -> Value:
    window = window_of(tt, x, **{"dilation": (1, 1), **geometry})
    refuse_unless(tt.format(x) is BFLOAT16 and not window.pool_can_be_sliced, "the batch is not what ttnn refuses")
    count = most_images(window, attrgetter("pool_can_be_sliced"))
    refuse_unless(count, "the window does not fit in L1")
    return by_images(tt, window, count)


@lowers(ops.MAX_POOL_2D)
def max_of_taps(tt: Lowerer, x: Value, **geometry: Any) -> Value:
    return _combine_taps(tt.g, ops.MAXIMUM, x, window_of(tt, x, **geometry), -math.inf)


@lowers(ops.AVERAGE_POOL_2D)
def mean_of_taps(tt: Lowerer, x: Value, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Value:
    g, window = tt.g, window_of(tt, x, kernel, stride, (1, 1), padding)

    def pixels_inside(axis: int) -> np.ndarray:
        starts = np.arange(window.result[axis + 1]) * stride[axis] - padding[axis][0]
        return np.minimum(starts + kernel[axis], window.image[axis + 1]) - np.maximum(starts, 0)

    counts = np.outer(pixels_inside(0), pixels_inside(1))[:, :, None]
    return g.div(_combine_taps(g, ops.ADD, x, window, 0), g.constant(counts, x.dtype))


def _combine_taps(g: Builder, op: Op, x: Value, window: Window, neutral: float) -> Value:
    """Down the columns and then along the lines."""
    x = pad_image(g, x, window.padding, neutral)
    for axis, geometry in enumerate(zip(window.result[1:3], window.kernel, window.stride, window.dilation), 1):
        x = _combine_along(g, op, x, axis, *geometry)
    return x


def _combine_along(g: Builder, op: Op, x: Value, axis: int, count: int, size: int, step: int, gap: int) -> Value:
    """`count` windows of `size` taps. The number of calls grows with the logarithm of `size`."""
    if size <= _MOST_TAPS:
        return reduce(partial(g.op, op), (g.narrow(x, axis, tap * gap, count, step) for tap in range(size)))
    if gap == 1 and (step == size or count == 1):
        outer, _, inner = around(x, axis)
        windows = g.reshape(g.narrow(x, axis, 0, count * size), (outer * count, 1, size, inner))
        return g.reshape(g.reduce(_REDUCTIONS[op], windows, [2]), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    length = x.static_shape[axis] - gap
    pairs = g.op(op, g.narrow(x, axis, 0, length), g.narrow(x, axis, gap, length))
    combined = _combine_along(g, op, pairs, axis, count, size // 2, step, 2 * gap)
    return g.op(op, combined, g.narrow(x, axis, (size - 1) * gap, count, step)) if size % 2 else combined


def _is_global(window: Window) -> bool:
    return window.kernel == window.image[1:3] and window.dilation == (1, 1) and not any(map(any, window.padding))


def _counted_padding(x: Value, window: Window) -> tuple[Value, Padding] | None:
    """The image before a PAD with zeros, and that padding, if ttnn's `count_include_pad` does the same."""
    pad = x.made_by(ops.PAD)
    if pad is None or pad.attrs["value"] != 0 or any(map(any, window.padding)):
        return None
    batch, *sides, channels = pad.attrs["padding"]
    is_even = all(before == after <= size // 2 for (before, after), size in zip(sides, window.kernel))
    return (pad.inputs[0], tuple(sides)) if is_even and batch == channels == (0, 0) else None


def _pool(tt: Lowerer, function: str, x: Value, window: Window, *args: Any, **options: Any) -> DeviceTensor:
    refuse_unless(tt.format(x) is BFLOAT16, "ttnn's pools have no float32")
    padding = [before for before, _ in window.padding]
    # More padding after than before is how ceil_mode arrives.
    geometry = window.image[1:3], window.kernel, window.stride, padding, window.dilation
    ceil_mode = any(after > before for before, after in window.padding)
    is_same = all(after >= before for before, after in window.padding)
    refuse_unless(
        is_same and window_counts(*geometry, ceil_mode) == list(window.result[1:3]), "ttnn's pools pad evenly"
    )
    # A pool keeps the shards that its image has.
    shards = [tensor.spec for tensor in tt.held(x) if not tensor.memory.is_interleaved]
    is_kept = shards and len(shards) == len(tt.held(x))
    schemes = tuple(possible_shards(shards[0], tt.target)) if is_kept else (HEIGHT, BLOCK)
    fits = all(window.fits(scheme, POOL_BUFFERS) for scheme in schemes)
    need = max(map(window.tensor_bytes, schemes)) + POOL_BUFFERS if fits else None
    image = image_for(tt, x, window, need)
    stays = fits and pools_into_tiles(image.spec)
    options |= {"ceil_mode": ceil_mode, "output_layout": TILE if stays else ROW_MAJOR, "config_tensor_in_dram": True}
    pooled = tt.call(
        function, image, *window.image, list(window.kernel), list(window.stride), padding, *args, **options
    )
    # ttnn may keep in L1 what the estimate did not, and what it does slice comes back unflattened.
    return pooled if stays else tt.reshape(tt.get(pooled), pooled.shape)
