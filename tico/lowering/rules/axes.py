"""Shapes of fewer axes that hold the same elements, for functions that take rank 4 at most."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import groupby

from tico.ir import Value

MOST_AXES = 4


def around(x: Value, axis: int) -> tuple[int, int, int]:
    """The number of elements before `axis`, along it, and after it."""
    shape = x.static_shape
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def runs(shape: Sequence[int], kinds: Sequence[Hashable]) -> list[list[int]]:
    """Neighbouring axes of one kind, which can be merged. Axes of size 1 are left out."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return [list(run) for _, run in groupby(axes, kinds.__getitem__)]


def merged(shape: Sequence[int], groups: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in group) for group in groups]
