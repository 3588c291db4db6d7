"""Converters from ATen operators to Graph operators, one family a file. Each has its operator's own signature."""

# ruff: noqa: F401 (they register themselves)
from tico.export.converters import (
    bitwise,
    convolution,
    creation,
    elementwise,
    functions,
    grid_sample,
    indexing,
    linear,
    movement,
    norms,
    padding,
    patches,
    pooling,
    recurrent,
    reduction,
    resize,
    scans,
    scatter,
    sorting,
    strides,
)
