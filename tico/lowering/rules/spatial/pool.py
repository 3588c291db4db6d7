"""Pools. Like convolutions they stay in L1 where they fit, and ttnn slices them from DRAM where not."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tico.ir import Builder, Op, Value, ops
from tico.lowering.rules.spatial.windows import Padding, image_for, pad_image, window_of
from tico.lowering.select import l1
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import lowers
from tico.program.calls import refuse_unless
from tico.program.calls.conv import averages_fit, window_counts
from tico.program.sharding import BLOCK, HEIGHT
from tico.program.specs import BFLOAT16, ROW_MAJOR, TILE
from tico.program.steps import DeviceTensor

_POOL_BUFFERS = 150_000


@lowers(ops.MAX_POOL_2D, layout=ROW_MAJOR, sharded=True)
def max_pool(tt: Lowerer, x: Value, **geometry: Any) -> DeviceTensor | Value:
    window = window_of(tt, x, **geometry)
    if _is_global(window):
        return tt.g.reduce(ops.REDUCE_MAX, x, (1, 2))
    return _pool(tt, "ttnn.max_pool2d", x, window, list(window.dilation))


@lowers(ops.MAX_POOL_2D)
def max_of_taps(tt: Lowerer, x: Value, **geometry: Any) -> Value:
    return _combine_taps(tt.g, ops.MAXIMUM, x, window_of(tt, x, **geometry), -math.inf)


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


@lowers(ops.AVERAGE_POOL_2D)
def mean_of_taps(tt: Lowerer, x: Value, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Value:
    g, window = tt.g, window_of(tt, x, kernel, stride, (1, 1), padding)

    def pixels_inside(axis: int) -> np.ndarray:
        starts = np.arange(window.result[axis + 1]) * stride[axis] - padding[axis][0]
        return np.minimum(starts + kernel[axis], window.image[axis + 1]) - np.maximum(starts, 0)

    counts = np.outer(pixels_inside(0), pixels_inside(1))[:, :, None]
    return g.div(_combine_taps(g, ops.ADD, x, window, 0), g.constant(counts, x.dtype))


def _combine_taps(g: Builder, op: Op, x: Value, window: l1.Window, neutral: float) -> Value:
    """Down the columns and then along the lines, so a window takes KH + KW slices."""
    x = pad_image(g, x, window.padding, neutral)
    for axis, (size, step, gap) in enumerate(zip(window.kernel, window.stride, window.dilation), 1):
        combined = g.narrow(x, axis, 0, window.result[axis], step)
        for tap in range(1, size):
            combined = g.op(op, combined, g.narrow(x, axis, tap * gap, window.result[axis], step))
        x = combined
    return x


def _is_global(window: l1.Window) -> bool:
    return window.kernel == window.image[1:3] and window.dilation == (1, 1) and not any(map(any, window.padding))


def _counted_padding(x: Value, window: l1.Window) -> tuple[Value, Padding] | None:
    """The image before a PAD with zeros, and that padding, if ttnn's `count_include_pad` does the same."""
    pad = x.made_by(ops.PAD)
    if pad is None or pad.attrs["value"] != 0 or any(map(any, window.padding)):
        return None
    batch, *sides, channels = pad.attrs["padding"]
    is_even = all(before == after <= size // 2 for (before, after), size in zip(sides, window.kernel))
    return (pad.inputs[0], tuple(sides)) if is_even and batch == channels == (0, 0) else None


def _pool(tt: Lowerer, function: str, x: Value, window: l1.Window, *args: Any, **options: Any) -> DeviceTensor:
    refuse_unless(tt.format(x) is BFLOAT16, "ttnn's pools have no float32")
    padding = [before for before, _ in window.padding]
    # More padding after than before is how ceil_mode arrives.
    geometry = window.image[1:3], window.kernel, window.stride, padding, window.dilation
    ceil_mode = any(after > before for before, after in window.padding)
    is_same = all(after >= before for before, after in window.padding)
    refuse_unless(
        is_same and window_counts(*geometry, ceil_mode) == list(window.result[1:3]), "ttnn's pools pad evenly"
    )
    schemes = (HEIGHT, BLOCK)
    fits = all(window.fits(scheme, _POOL_BUFFERS) for scheme in schemes)
    need = max(map(window.tensor_bytes, schemes)) + _POOL_BUFFERS if fits else None
    image = image_for(tt, x, window, need)
    options |= {"ceil_mode": ceil_mode, "output_layout": TILE if fits else ROW_MAJOR, "config_tensor_in_dram": True}
    pooled = tt.call(
        function, image, *window.image, list(window.kernel), list(window.stride), padding, *args, **options
    )
    # ttnn may keep in L1 what the estimate did not, and what it does slice comes back unflattened.
    return pooled if fits else tt.reshape(tt.get(pooled), pooled.shape)
