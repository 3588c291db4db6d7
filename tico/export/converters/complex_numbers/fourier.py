"""Fourier transforms of a fixed size, as products with constant matrices. A long one is factored into short ones."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tico.export.converters.complex_numbers.pairs import (
    Complex,
    bilinear,
    converts_always,
    each_part,
    is_complex,
    pair,
    real_parts,
)
from tico.export.converters.promotion import in_float32
from tico.export.registry import Converting, require
from tico.ir import Builder, Data, Dim, DType, Value, ops
from tico.ir.data import literal
from tico.ir.dims import is_static, minimum, product
from tico.support.arguments import as_tuple

_LONGEST_PRODUCT = 1024
"""Its two matrices take 8 MiB in float32."""
_LARGEST_PRIME = 2048
_LONGEST = 1 << 22

FORWARD, INVERSE = -1, 1
"""The sign of the exponent."""
UNSCALED, BY_ROOT, BY_SIZE = range(3)
"""ATen's `normalization`."""

_tables: WeakValueDictionary[Any, Data] = WeakValueDictionary()
"""Transforms of one size share their matrices, which a file then holds once."""


def _roots(size: int, shape: tuple[int, int], sign: int, scale: float, dtype: DType) -> Complex:
    """`scale * exp(sign * 2 pi i * row * column / size)`, with exact zeros."""

    def table(function: np.ufunc) -> Value:
        key = size, shape, sign, scale, dtype, function
        if (data := _tables.get(key)) is None:
            circle = function(sign * 2 * np.pi / size * np.arange(size))
            circle[np.abs(circle) < 1e-12] = 0
            data = _tables[key] = literal(scale * circle[np.outer(*map(np.arange, shape)) % size], dtype)
        return Value.constant(data)

    return Complex(table(np.cos), table(np.sin))


def _transform(g: Builder, z: Value | Complex, size: int, count: int, sign: int, scale: float) -> Complex:
    """The first `count` bins, along the last axis. That may be shorter than `size`, as if zeros followed."""
    (*outer, length), dtype = real_parts(z)[0].type
    rows = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    if size <= _LONGEST_PRODUCT or rows == 1:
        require(
            size <= _LARGEST_PRIME,
            f"its size has the prime factor {size}, and the limit is {_LARGEST_PRIME}; pad it to a power of two",
        )
        matrix = _roots(size, (count, length), sign, scale, dtype)
        return bilinear(g, lambda x, weight: g.op(ops.FULLY_CONNECTED, x, weight), z, matrix)

    # Cooley and Tukey's step: fold it into a matrix, transform the columns, turn each element, transform the rows.
    columns, swap = size // rows, (0, 2, 1)
    z = each_part(z, g.pad, [*[(0, 0)] * len(outer), (0, size - length)])
    z = each_part(z, g.reshape, (product(outer), rows, columns))
    z = _transform(g, each_part(z, g.transpose, swap), rows, rows, sign, scale)
    z = bilinear(g, g.mul, z, _roots(size, (columns, rows), sign, 1, dtype))
    kept = math.ceil(count / rows)
    z = _transform(g, z.map(g.transpose, swap), columns, kept, sign, 1)
    return z.map(g.transpose, swap).map(g.reshape, (*outer, kept * rows)).map(g.narrow, -1, 0, count)


def _cut(g: Builder, x: Value, axis: int, size: int) -> Value:
    """With `axis` last, and of a fixed length of at most `size`."""
    x = g.move_axis(x, axis, -1)
    if not is_static(x.shape[-1]):
        x = g.pad(x, [*[(0, 0)] * (x.rank - 1), (0, size)])
    return g.narrow(x, -1, 0, minimum(x.shape[-1], size))


def _fixed(size: Dim) -> int:
    require(is_static(size), "a Fourier transform needs a fixed size; pass one, or leave that axis static")
    require(size <= _LONGEST, f"its size is {size}, and the limit is {_LONGEST}; transform it in windows")
    return int(size)


def along_axis(g: Builder, z: Value | Complex, axis: int, size: Dim, count: Dim, sign: int, scaling: int) -> Complex:
    """`count` bins of the transform of `z`, which is cut or filled up to `size`."""
    size = _fixed(size)
    # A spectrum has more range than bfloat16 has digits: rounding would bury weak bins under the strong ones' noise.
    in_float32(g)
    z = each_part(z, partial(_cut, g), axis, size)
    return _transform(g, z, size, int(count), sign, size ** (-scaling / 2)).map(g.move_axis, -1, axis)


def real_signal(g: Builder, z: Value | Complex, axis: int, size: Dim, sign: int, scaling: int) -> Value:
    """The transform of half a spectrum. A bin counts twice where it stands for its mirror image too."""
    z = each_part(z, partial(_cut, g), axis, _fixed(size) // 2 + 1)
    shape, dtype = real_parts(z)[0].type
    z = each_part(z, g.mul, g.constant(np.where(2 * np.arange(shape[-1]) % size, 2, 1), dtype))
    return g.move_axis(along_axis(g, z, -1, size, size, sign, scaling).real, -1, axis)


def _along_axes(g: Converting, z: Any, axes: Sequence[int], sign: int, scaling: int, last_size: Dim | None) -> Any:
    """The result's shape gives the sizes. If it is real, the last of the axes holds half a spectrum.

    If the result has only half a spectrum there, `last_size` is the size of the whole.
    """
    z, sizes = each_part(z, g.cast, g.result.dtype), g.result.shape
    if last_size is not None:
        z = along_axis(g, z, axes[-1], last_size, sizes[axes[-1]], sign, scaling)
    for axis in axes if last_size is None and is_complex(g.call) else axes[:-1]:
        z = along_axis(g, z, axis, sizes[axis], sizes[axis], sign, scaling)
    return (
        pair(g, z, g.result.dtype)
        if is_complex(g.call)
        else real_signal(g, z, axes[-1], sizes[axes[-1]], sign, scaling)
    )


def _fft(sign: int, is_of_reals: bool, g: Converting, z: Any, sizes: Any, axes: Any, norm: str | None) -> Any:
    """torch's own decomposition of these would fix every dynamic size."""
    shape, sizes = real_parts(z)[0].shape, None if sizes is None else as_tuple(sizes)
    axes = range(-len(sizes or shape), 0) if axes is None else as_tuple(axes)
    is_scaled = (norm == "forward") == (sign == FORWARD)
    scaling = BY_ROOT if norm == "ortho" else BY_SIZE if is_scaled else UNSCALED
    last_size = (sizes[-1] if sizes and sizes[-1] != -1 else shape[axes[-1]]) if is_of_reals else None
    return _along_axes(g, z, axes, sign, scaling, last_size)


for _name, _sign in dict(fft=FORWARD, rfft=FORWARD, hfft=FORWARD, ifft=INVERSE, irfft=INVERSE, ihfft=INVERSE).items():
    converts_always(f"fft_{_name} fft_{_name}2 fft_{_name}n")(partial(_fft, _sign, _name in ("rfft", "ihfft")))


@converts_always("_fft_c2c")
def complex_to_complex(g: Converting, z: Complex, axes: list[int], scaling: int, forward: bool) -> Complex:
    return _along_axes(g, z, axes, FORWARD if forward else INVERSE, scaling, None)


@converts_always("_fft_r2c")
def real_to_complex(g: Converting, x: Value, axes: list[int], scaling: int, onesided: bool) -> Complex:
    return _along_axes(g, x, axes, FORWARD, scaling, x.shape[axes[-1]])


@converts_always("_fft_c2r")
def complex_to_real(g: Converting, z: Complex, axes: list[int], scaling: int, size: Dim) -> Value:
    return _along_axes(g, z, axes, INVERSE, scaling, None)
