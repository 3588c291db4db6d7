"""Converters from ATen operators to Graph operators, one family a file. Each has its operator's own signature."""

from tico.export.converters import (  # noqa: F401 (they register themselves)
    creation,
    elementwise,
    indexing,
    linear,
    movement,
    norms,
    reduction,
    spatial,
)
