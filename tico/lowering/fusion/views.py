"""A chain of reshapes, transposes and slices as one strided view, so that a pattern matches any such chain."""

from __future__ import annotations

import math
from typing import NamedTuple

from tico.ir import Node, Value, ops
from tico.rewrites.match import before_reshapes

REARRANGEMENTS = (ops.RESHAPE, ops.TRANSPOSE, ops.SLICE)
_LONGEST_CHAIN = 12

Axes = list[tuple[int, int]]
"""The size and the stride of each axis."""


class View(NamedTuple):
    base: Value
    offset: int
    axes: Axes

    def walks(self, axes: Axes) -> bool:
        """Whether this view visits the elements of `base` in the order that `axes` do."""
        return runs_of(self.axes) == runs_of(axes)


def view_of(x: Value, steps: int = _LONGEST_CHAIN) -> View:
    """`x` in terms of the earliest value that strides can reach."""
    node = x.made_by(*REARRANGEMENTS) if steps and x.numel != 0 else None
    view = None
    if node is not None:
        # Only the last of several reshapes counts. An earlier one might not be expressible in strides.
        source = before_reshapes(x) if node.op is ops.RESHAPE else node.inputs[0]
        view = _apply(node, view_of(source, steps - 1))
    shape = x.static_shape
    return view or View(x, 0, [(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)])


def _apply(node: Node, view: View) -> View | None:
    if node.op is ops.TRANSPOSE:
        return view._replace(axes=[view.axes[axis] for axis in node.attrs["perm"]])
    if node.op is ops.SLICE:
        strides = [stride for _, stride in view.axes]
        offset = view.offset + sum(begin * stride for begin, stride in zip(node.attrs["begin"], strides))
        steps = [stride * step for stride, step in zip(strides, node.attrs["step"])]
        return View(view.base, offset, list(zip(node.attrs["size"], steps)))
    runs, axes = runs_of(view.axes), []
    for size in reversed(node.output.static_shape):
        length, stride = runs.pop() if size > 1 else (1, 0)
        if length % size:
            return None
        if length > size:
            runs.append((length // size, stride * size))
        axes.append((size, stride))
    return view._replace(axes=axes[::-1])


def runs_of(axes: Axes) -> Axes:
    """The same walk in the fewest axes: those of one element are dropped, and contiguous neighbours are merged."""
    runs: Axes = []
    for size, stride in axes:
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    return runs


def heads_side_by_side(shape: tuple[int, ...], size: int) -> Axes:
    """The first `size` elements of each head of [B, H, S, D], in the order [B, S, H, size]."""
    batch, heads, length, width = shape
    return [(batch, heads * length * width), (length, width), (heads, length * width), (size, 1)]
