"""An input image reaches its first convolution in tiles, with the stride and some lines folded into its channels.

    Before: y = conv(transpose(x), filters[64, 7, 7, 3], stride=2)
    After:  y = conv(input_image(x), filters[64, 2, 4, 24], dilation=(2, 1))

A row-major image has a page for each pixel, and a core waits for each page in turn. A tile holds 32 pixels but pads
their channels to 32. The folds put that padding to use, and leave the kernel fewer lines to gather for each window.
The host does all this while it converts the input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tico.ir import Builder, Graph, Node, Rewrite, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.lowering.fusion.activation import ACTIVATED
from tico.program.specs import TILE_SIZE
from tico.program.steps import Permutes, Windows

_FEWEST_PIXELS = 4096
"""Fewer take little more than a launch."""


@fused()
def INPUT_IMAGE(
    x: Value, *, images: range, batch: int, shape: tuple[int, ...], permutes: Permutes, windows: Windows | None = None
) -> Type:
    """Those images of the `batch` in the input `x`. Each is reordered as an Upload says, and then has `shape`."""
    return Type((len(images), *shape), x.dtype)


def images_from_the_host(graph: Graph) -> Rewrite:
    inputs = set(graph.inputs)

    @rewrites(ops.CONV_2D, ACTIVATED[ops.CONV_2D])
    def convolve_input_image(g: Builder, node: Node) -> Value | None:
        x, filters, _ = node.inputs
        is_patches = filters.shape[1:3] == tuple(node.attrs["stride"])
        if is_patches or not x.dtype.is_float or math.prod(x.static_shape[:3]) < _FEWEST_PIXELS:
            return None
        source, permutes = _origin(x)
        return _from_the_host(g, node, source, permutes) if source in inputs and len(source.uses) == 1 else None

    return convolve_input_image


def _origin(x: Value) -> tuple[Value, Permutes]:
    """The value of which `x` is only a reordering within each image, and that reordering."""
    batch, permutes = x.shape[0], []
    while node := x.made_by(ops.RESHAPE, ops.TRANSPOSE, alone=True):
        shape, order = node.inputs[0].static_shape, node.attrs.get("perm")
        if batch != 1 and (shape[0] != batch or (order and order[0])):
            break
        if order:
            permutes.append((shape, tuple(order)) if batch == 1 else (shape[1:], tuple(axis - 1 for axis in order[1:])))
        x = node.inputs[0]
    return x, tuple(reversed(permutes))


@dataclass(frozen=True)
class _Stem:
    """The attributes of an INPUT_IMAGE, and the filters and attributes of the convolution that reads it."""

    image: dict[str, Any]
    filters: Value
    attrs: dict[str, Any]


def _from_the_host(g: Builder, node: Node, source: Value, permutes: Permutes) -> Value:
    x, filters, bias = node.inputs
    stem = _Stem({"shape": x.static_shape[1:], "permutes": permutes}, filters, node.attrs)
    if filters.data is not None and filters.shape[3] == x.shape[3] and tuple(node.attrs["dilation"]) == (1, 1):
        stem = _with_lines_folded(g, _with_stride_folded(g, node, stem))
    image = g.op(INPUT_IMAGE, source, images=range(x.static_shape[0]), batch=x.static_shape[0], **stem.image)
    return g.op(node.op, image, stem.filters, bias, **stem.attrs)


def _with_stride_folded(g: Builder, node: Node, stem: _Stem) -> _Stem:
    """The pixels of each step of the stride become one."""
    (height, width, channels), (down, across) = stem.image["shape"], node.attrs["stride"]
    if not channels < channels * down * across <= TILE_SIZE or (geometry := _folded_geometry(node)) is None:
        return stem
    zeros, padding = geometry
    fold = (height // down, down, width // across, across * channels), (0, 2, 1, 3)
    shape = height // down, width // across, down * across * channels
    padded = g.pad(stem.filters, ((0, 0), *zeros, (0, 0)))
    outputs, lines, columns, _ = padded.static_shape
    blocks = g.transpose(g.reshape(padded, (-1, down, columns // across, across * channels)), (0, 2, 1, 3))
    return _Stem(
        {"shape": shape, "permutes": (*stem.image["permutes"], fold)},
        g.reshape(blocks, (outputs, lines // down, columns // across, shape[2])),
        stem.attrs | {"stride": (1, 1), "padding": tuple(padding)},
    )


def _with_lines_folded(g: Builder, stem: _Stem) -> _Stem:
    """Each pixel also gets the channels of those below it, so the kernel skips their lines."""
    (height, width, channels), (outputs, taps, columns, _) = stem.image["shape"], stem.filters.static_shape
    lines = math.ceil(taps / max(TILE_SIZE // channels, 1))
    if lines == taps or stem.attrs["stride"][0] != 1 or columns == 1:
        return stem
    size, ((above, below), sides) = math.ceil(taps / lines), stem.attrs["padding"]
    extra = size * lines - taps
    blocks = g.reshape(g.pad(stem.filters, ((0, 0), (0, extra), (0, 0), (0, 0))), (-1, size, columns * channels))
    shape = above + height + below + extra - size + 1, width, channels * size
    return _Stem(
        stem.image | {"shape": shape, "windows": Windows((-1, height, width * channels), (above, below + extra), size)},
        g.reshape(g.transpose(blocks, (0, 2, 1)), (outputs, lines, columns, shape[2])),
        stem.attrs | {"padding": ((0, 0), sides), "dilation": (size if lines > 1 else 1, 1)},
    )


def _folded_geometry(node: Node) -> tuple[list[tuple[int, int]], list[tuple[int, int]]] | None:
    """For each axis, the zeros around the filter that align it with the folded pixels, and the padding of those."""
    x, filters, _ = node.inputs
    zeros, padding = [], []
    for axis, (step, (before, _)) in enumerate(zip(node.attrs["stride"], node.attrs["padding"]), 1):
        size, taps, front = x.static_shape[axis], filters.static_shape[axis], -before % step
        first, count = (before + front) // step, math.ceil((front + taps) / step)
        last = node.output.static_shape[axis] - 1 + count - first - size // step
        if size % step or last < 0:
            return None
        zeros.append((front, count * step - front - taps))
        padding.append((first, last))
    return zeros, padding
