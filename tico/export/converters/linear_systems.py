"""Inverses, determinants and solutions of small systems, such as a camera's matrix or a covariance.

Elimination is unrolled, a column a step. A file cannot raise, so a matrix that PyTorch refuses as singular, or as not
positive definite, gives NaN or infinities.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from tico.export.converters.promotion import in_float32, overloads
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Builder, DType, Value, ops
from tico.ir.dims import is_static, product

_LARGEST = 64


def _size(a: Value) -> int:
    size = a.shape[-1]
    require(is_static(size) and size <= _LARGEST, f"it is unrolled, for matrices of a fixed size of at most {_LARGEST}")
    return int(size)


def _stack(g: Builder, x: Value, batch: Sequence[Any]) -> Value:
    """With one axis for the batch."""
    return g.reshape(g.broadcast_to(x, (*batch, *x.shape[-2:])), (product(batch), *x.shape[-2:]))


def _swapped(g: Builder, x: Value, is_swapped: bool = True) -> Value:
    return g.move_axis(x, -1, -2) if is_swapped else x


def _flags(g: Builder, flags: np.ndarray) -> Value:
    return g.constant(flags, DType.BOOL)


def _eliminated(
    g: Builder, rows: Value, order: Sequence[int], pivoting: bool
) -> tuple[Value, list[Value], list[Value]]:
    """Gauss and Jordan's method on a stack of [A | B]. Gives the inverse of A times B, the pivots, and their signs.

    A sign is -1 where two rows were exchanged.
    """
    places, pivots, signs = np.arange(len(order))[:, None], [], []
    for step in order:
        row, is_here = g.narrow(rows, 1, step, 1), _flags(g, places == step)
        if pivoting and step != order[-1]:
            sizes = g.select(_flags(g, places >= step), g.op(ops.ABS, g.narrow(rows, 2, step, 1)), -1)
            best = g.cast(g.unsqueeze(g.op(ops.ARG_MAX, sizes, axis=1), 1), DType.INT32)
            is_best = g.equal(best, g.constant(places, DType.INT32))
            row, rows = g.reduce(ops.SUM, g.select(is_best, rows, 0), [1], True), g.select(is_best, row, rows)
            signs.append(g.select(g.equal(best, step), g.constant(1, rows.dtype), -1))
        pivots.append(pivot := g.narrow(row, 2, step, 1))
        is_solving = rows.shape[2] != len(order)  # a determinant of 0 is no fault
        unit = g.div(row, pivot if is_solving else g.select(g.equal(pivot, 0), 1, pivot))
        rows = g.select(is_here, unit, g.sub(rows, g.mul(g.narrow(rows, 2, step, 1), unit)))
    return g.narrow(rows, 2, len(order), rows.shape[2] - len(order)), pivots, signs


def _first_fault(g: Converting, faults: Sequence[Value]) -> Value:
    """LAPACK's `info`: 0, or the number of the first step that failed."""
    info = g.constant(0, DType.INT32)
    for number, fault in reversed(list(enumerate(faults, 1))):
        info = g.select(fault, number, info)
    assert g.results[-1] is not None
    return g.reshape(info, g.results[-1].shape) if faults else g.full(g.results[-1].shape, 0, DType.INT32)


def _solved(g: Builder, a: Value, b: Value, triangle: str | None = None) -> tuple[Value, list[Value]]:
    """X for which A X = B, and the pivots. Of a triangular A, the other triangle is not read."""
    size, batch = _size(a), ops.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if triangle:
        a = g.select(_flags(g, np.tri(size).T if triangle == "upper" else np.tri(size)), a, 0)
    rows = in_float32(g).concat([_stack(g, a, batch), _stack(g, b, batch)], 2)
    x, pivots, _ = _eliminated(g, rows, range(size)[:: -1 if triangle == "upper" else 1], pivoting=not triangle)
    return g.reshape(x, (*batch, *b.shape[-2:])), pivots


def _identity(g: Builder, a: Value) -> Value:
    return g.constant(np.eye(_size(a)), a.dtype)


@converts(aten.linalg_inv.default, aten.inverse.default)
def inverse(g: Converting, a: Value) -> Value:
    return _solved(g, a, _identity(g, a))[0]


@converts(aten.linalg_inv_ex.default)
def inverse_and_info(g: Converting, a: Value, *, check_errors: bool) -> list[Value]:
    x, pivots = _solved(g, a, _identity(g, a))
    return [x, _first_fault(g, [g.equal(pivot, 0) for pivot in pivots])]


@converts(aten.linalg_solve.default)
def solve(g: Converting, a: Value, b: Value, *, left: bool) -> Value:
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    b = g.unsqueeze(b, -1) if is_vector else _swapped(g, b, not left)
    x = _solved(g, _swapped(g, a, not left), b)[0]
    return g.reshape(_swapped(g, x, not left), g.result.shape)


@converts(aten.linalg_solve_ex.default)
def solve_and_info(g: Converting, a: Value, b: Value, *, left: bool, check_errors: bool) -> list[Value]:
    return [solve(g, a, b, left=left), inverse_and_info(g, _swapped(g, a, not left), check_errors=False)[1]]


@converts(aten.linalg_solve_triangular.default)
def solve_triangular(g: Converting, a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    a = g.select(_flags(g, np.eye(_size(a))), 1, a) if unitriangular else a
    x = _solved(g, _swapped(g, a, not left), _swapped(g, b, not left), "upper" if upper == left else "lower")[0]
    return _swapped(g, x, not left)


@converts(aten.triangular_solve.default)
def triangular_solve(g: Converting, b: Value, a: Value, upper: bool, transpose: bool, unit: bool) -> list[Value]:
    x = solve_triangular(g, _swapped(g, a, transpose), b, upper=upper != transpose, left=True, unitriangular=unit)
    return [x, g.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


def _factors(g: Converting, a: Value) -> tuple[list[Value], list[Value]]:
    """The pivots and the signs whose product is the determinant, each in the shape of the batch."""
    _, pivots, signs = _eliminated(g, _stack(in_float32(g), a, a.shape[:-2]), range(_size(a)), pivoting=True)
    one = g.full(g.result.shape, 1, a.dtype)
    return [g.reshape(x, one.shape) for x in pivots] or [one], [g.reshape(x, one.shape) for x in signs]


@converts(*overloads("det linalg_det"))
def determinant(g: Converting, a: Value) -> Value:
    pivots, signs = _factors(g, a)
    return reduce(g.mul, signs, reduce(g.mul, pivots))


@converts(*overloads("slogdet linalg_slogdet"))
def sign_and_logarithm(g: Converting, a: Value) -> list[Value]:
    pivots, signs = _factors(g, a)
    logarithms = (g.op(ops.LOG, g.op(ops.ABS, pivot)) for pivot in pivots)
    return [reduce(g.mul, [*signs, *(g.op(ops.SIGN, pivot) for pivot in pivots)]), reduce(g.add, logarithms)]


@converts(aten.logdet.default)
def logarithm(g: Converting, a: Value) -> Value:
    sign, size = sign_and_logarithm(g, a)
    return g.select(g.less(sign, 0), np.nan, size)


def _cholesky(g: Converting, a: Value, upper: bool) -> tuple[Value, list[Value]]:
    """The factor, and what each step took the root of. Only the factor's own triangle of `a` is read."""
    places, columns, squares = np.arange(_size(a))[:, None], [], []
    rest = _stack(in_float32(g), _swapped(g, a, upper), a.shape[:-2])
    for step in range(len(places)):
        column = g.narrow(rest, 2, step, 1)
        squares.append(g.narrow(column, 1, step, 1))
        columns.append(g.select(_flags(g, places >= step), g.div(column, g.op(ops.SQRT, squares[-1])), 0))
        rest = g.sub(rest, g.mul(columns[-1], _swapped(g, columns[-1])))
    return _swapped(g, g.reshape(g.concat(columns or [rest], 2), a.shape), upper), squares


converts(*overloads("cholesky? linalg_cholesky"))(lambda g, a, upper: _cholesky(g, a, upper)[0])


@converts(aten.linalg_cholesky_ex.default)
def cholesky_and_info(g: Converting, a: Value, *, upper: bool, check_errors: bool) -> list[Value]:
    factor, squares = _cholesky(g, a, upper)
    return [factor, _first_fault(g, [g.op(ops.LOGICAL_NOT, g.greater(square, 0)) for square in squares])]


@converts(aten.cholesky_solve.default)
def cholesky_solve(g: Converting, b: Value, factor: Value, upper: bool) -> Value:
    lower = _swapped(g, factor, upper)
    return _solved(g, _swapped(g, lower), _solved(g, lower, b, "lower")[0], "upper")[0]


converts(aten.cholesky_inverse.default)(lambda g, factor, upper: cholesky_solve(g, _identity(g, factor), factor, upper))
converts(aten._linalg_check_errors.default)(lambda g, info, name, is_matrix: None)
