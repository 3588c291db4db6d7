"""Making a convolution or a pool smaller: fewer taps, fewer images, or fewer lines at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from tico.ir import Builder, Value
from tico.lowering.select.lowerer import Lowerer
from tico.program.calls import refuse_unless
from tico.program.sharding import Window
from tico.program.specs import TILE_SIZE

Fits = Callable[[Window], object]


def live_taps(window: Window) -> list[range]:
    """For each axis of the kernel, its taps without those at either end that see only padding."""
    ranges = []
    for axis, (size, step, gap) in enumerate(zip(window.kernel, window.stride, window.dilation)):
        before, travel = window.padding[axis][0], (window.result[axis + 1] - 1) * step
        first, last = math.ceil((before - travel) / gap), (window.image[axis + 1] - 1 + before) // gap
        ranges.append(range(max(first, 0), min(last + 1, size)) or range(size))
    return ranges


def trimmed(g: Builder, x: Value, window: Window) -> tuple[Value, dict[str, Any]]:
    """The image, padding and dilation with which the live taps give the same result."""
    padding, dilation = [], []
    for axis, taps in enumerate(live_taps(window)):
        first, count, around = _covered(window, axis, range(window.result[axis + 1]), taps)
        x = g.narrow(x, axis + 1, first, count)
        padding.append(around)
        dilation.append(window.dilation[axis] if len(taps) > 1 else 1)
    return x, {"padding": tuple(padding), "dilation": tuple(dilation)}


def _covered(window: Window, axis: int, places: range, taps: range) -> tuple[int, int, tuple[int, int]]:
    """What these taps see at these places of the result: the first pixel, how many, and the padding around them."""
    step, gap, before = window.stride[axis], window.dilation[axis], window.padding[axis][0]
    start, end = places[0] * step + taps[0] * gap - before, places[-1] * step + taps[-1] * gap - before + 1
    first, last = max(start, 0), min(end, window.image[axis + 1])
    refuse_unless(first < last, "a part of the result sees nothing but padding")
    return first, last - first, (first - start, end - last)


def _shares(total: int, pixels: int) -> Iterator[int]:
    """Ever smaller shares of `total` things of so many pixels, in whole tiles if possible, which are cheap to join."""
    unit, share = TILE_SIZE // math.gcd(TILE_SIZE, pixels), total
    while share > 1:
        share = math.ceil(total / math.ceil(total / (share - 1)))
        share -= share % unit if share > unit else 0
        yield share


def most_images(window: Window, fits: Fits) -> int:
    """How many images fit at a time, where all do not. 0 if one does not either."""
    shares = _shares(window.image[0], math.prod(window.result[1:3]))
    return next((count for count in shares if fits(window.with_images(count))), 0)


def most_lines(window: Window, fits: Fits) -> int:
    """The same for the lines of one image's result."""
    return next((count for count in _shares(*window.result[1:3]) if fits(window.part(0, count))), 0)


def by_images(tt: Lowerer, window: Window, count: int) -> Value:
    """The node, on `count` images at a time."""
    batch, height = window.image[:2]
    firsts = range(0, batch, count)
    return _joined(tt, [_on_lines(tt, window, first * height, min(count, batch - first), height) for first in firsts])


def by_lines(tt: Lowerer, window: Window, count: int) -> Value:
    """The node, which has one image, for `count` lines of its result at a time."""
    lines, parts = range(window.result[1]), []
    for start in lines[::count]:
        first, height, around = _covered(window, 0, lines[start : start + count], range(window.kernel[0]))
        parts.append(_on_lines(tt, window, first, 1, height, padding=(around, window.padding[1])))
    return _joined(tt, parts)


def _on_lines(tt: Lowerer, window: Window, first: int, images: int, height: int, **changes: Any) -> Value:
    """The image is cut while it is flattened, as its maker left it."""
    g, (x, *weights), (width, channels) = tt.g, tt.node.inputs, window.image[2:]
    pixels = g.narrow(g.reshape(x, window.flat_image), 2, first * width, images * height * width)
    return g.clone_with(tt.node, g.reshape(pixels, (images, height, width, channels)), *weights, **changes)


def _joined(tt: Lowerer, parts: list[Value]) -> Value:
    return tt.g.concat([tt.g.reshape(part, (1, 1, -1, part.shape[3])) for part in parts], 2)
