"""Calls with random shapes, for the functions whose rules depend most on shape and rank."""

import math
import random

from tests.program.witness.rows import T, row
from tico.program.calls import Refused
from tico.program.calls.table import resized
from tico.program.specs import BFLOAT16, FLOAT32, INT32, ROW_MAJOR, TILE, UINT32


def _shape(pick):
    while True:
        shape = tuple(pick.choice([1, 1, 2, 3, 5, 32, 33, 64]) for _ in range(pick.choice([1, 2, 2, 3, 3, 4, 4, 5, 6])))
        if math.prod(shape[:-2]) <= 200:
            return shape


def _regrouped(pick, shape):
    sizes = [1] * pick.randint(1, 6)
    keeps_last = pick.random() < 0.5
    for axis, size in enumerate(shape):
        sizes[-1 if keeps_last and axis == len(shape) - 1 else pick.randrange(len(sizes))] *= size
    return tuple(sizes)


def _candidates(pick):
    shape, dtype, layout = _shape(pick), pick.choice([BFLOAT16, FLOAT32, INT32]), pick.choice([TILE, TILE, ROW_MAJOR])
    x, axis = T(shape, dtype, layout), pick.randrange(len(shape))
    starts = [pick.choice([0, 0, pick.randrange(size)]) for size in shape]
    ends = [pick.choice([size, pick.randint(start + 1, size)]) for start, size in zip(starts, shape)]
    other = T(resized(shape, axis, pick.choice([1, 4, 32])), dtype, layout)
    narrow = T(tuple(pick.choice([1, size]) for size in shape)[pick.randint(0, len(shape)) :], dtype, layout)
    index = T(other.shape, UINT32, layout, low=0, high=shape[axis] - 1)
    keepdim = pick.random() < 0.5
    front = [pick.choice([0, 2]) if layout is ROW_MAJOR else 0 for _ in shape]
    yield row("to_layout", x, pick.choice([TILE, ROW_MAJOR]))
    yield row("typecast", x, pick.choice([BFLOAT16, FLOAT32, INT32, UINT32]))
    yield row("reshape", x, _regrouped(pick, shape))
    yield row("permute", x, pick.sample(range(len(shape)), len(shape)))
    yield row("concat", [x, other], axis)
    yield row("slice", x, starts, ends, [pick.choice([1, 1, 1, 2]) for _ in shape])
    yield row("pad", x, [(before, pick.choice([0, 0, 1])) for before in front], 1)
    yield row("repeat", x, [pick.choice([1, 1, 2]) for _ in shape])
    yield row("expand", x, [pick.choice([1, 3]) if size == 1 else size for size in shape])
    yield row("gather", x, axis, index)
    yield row("scatter_add", x, axis, index, other)
    yield row(pick.choice(["add", "maximum", "gt"]), *pick.sample([x, narrow], 2))
    yield row("where", *pick.sample([x, narrow, narrow], 3))
    yield row(pick.choice(["sum", "mean", "max", "min"]), x, sorted({axis, pick.randrange(len(shape))}), keepdim)
    yield row("argmax", x, axis, keepdim)
    yield row(pick.choice(["cumsum", "sort"]), x, axis)


def random_rows(seed):
    """Those calls on one random tensor that the declarations allow."""
    for candidate in _candidates(random.Random(seed)):
        try:
            candidate.build()
        except Refused:
            continue
        yield candidate
