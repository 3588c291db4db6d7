"""Converters from ATen operators to Graph operators, one family a file. Each has its operator's own signature."""

# ruff: noqa: F401 (they register themselves)
from tico.export.converters import creation, linear_systems, movement
from tico.export.converters.complex_numbers import fourier, short_time
from tico.export.converters.complex_numbers import linear as complex_linear
from tico.export.converters.elementwise import arithmetic, bitwise, functions, special
from tico.export.converters.indexing import gather, scatter, strides
from tico.export.converters.network import experts, linear, norms, paged, recurrent
from tico.export.converters.reduction import reduce, scans, sorting
from tico.export.converters.spatial import convolution, grid_sample, padding, patches, pooling, resize
