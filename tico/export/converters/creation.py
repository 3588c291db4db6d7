"""Operators that make a tensor. PyTorch's own result gives its shape and dtype."""

from typing import Any

import torch

from tico.export.converters.promotion import operand, overloads
from tico.export.registry import Converting, aten, converts, require
from tico.ir import DType, Sym, Value, ops


def _filled(g: Converting, number: Any) -> Value:
    return g.full(g.result.shape, number, g.result.dtype)


@converts(*overloads("full full_like fill.Scalar new_full scalar_tensor"))
def full(g: Converting, *shape_and_number: Any, **options: Any) -> Value:
    return _filled(g, shape_and_number[-1])


@converts(*overloads("zeros zeros_like new_zeros zero"))
@converts(*overloads("empty.memory_format empty_like new_empty empty_strided new_empty_strided empty_permuted"))
def zeros(g: Converting, *shape: Any, **options: Any) -> Value:
    """PyTorch leaves the contents of `empty` open, so zeros are as right as any."""
    return _filled(g, 0)


@converts(*overloads("ones ones_like new_ones"))
def ones(g: Converting, *shape: Any, **options: Any) -> Value:
    return _filled(g, 1)


@converts(*overloads("linspace logspace tril_indices triu_indices fft_fftfreq fft_rfftfreq"))
@converts(*overloads("hann_window hann_window.periodic hamming_window hamming_window.periodic"))
@converts(*overloads("blackman_window blackman_window.periodic bartlett_window bartlett_window.periodic"))
@converts(*overloads("kaiser_window kaiser_window.periodic kaiser_window.beta"))
@converts(*overloads("hamming_window.periodic_alpha hamming_window.periodic_alpha_beta"))
def computed_now(g: Converting, *numbers: Any, **options: Any) -> Value:
    """Let PyTorch compute a tensor that depends only on plain numbers, so that it matches to the last bit."""
    require(not any(isinstance(number, Sym) for number in numbers), "it needs fixed sizes and bounds")
    function: Any = g.call.target
    return g.tensor(function(*numbers, dtype=g.result.dtype.to_torch()))


@converts(aten.arange.start_step, aten.arange.start)
def arange(g: Converting, start: Any, end: Any, step: Any = 1, **options: Any) -> Value:
    (count,), dtype = g.result
    numbers = (start, end, step)
    if all(isinstance(n, Sym) or (isinstance(n, int) and abs(n) < 2**30) for n in numbers) and isinstance(step, int):
        return g.cast(g.op(ops.RANGE, start=start, limit=end, delta=step), dtype)
    if not any(isinstance(n, Sym) for n in numbers):
        return g.tensor(torch.arange(start, end, step, dtype=dtype.to_torch()))
    return g.cast(g.add(g.mul(g.iota(count, DType.FLOAT32 if dtype.is_half else dtype), step), start), dtype)


converts(aten.arange.default)(lambda g, end, **options: arange(g, 0, end))


@converts(*overloads("linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor"))
def linspace(g: Converting, start: Any, end: Any, steps: int, **options: Any) -> Value:
    """Count from both ends towards the middle, as PyTorch does, so that the ends are exact."""
    dtype = g.result.dtype
    require(dtype.is_float, "integer steps between tensors would depend on float rounding; ask for a float dtype")
    start, end = (g.widen(operand(g, x, dtype)) for x in (start, end))
    if steps <= 1:
        return g.cast(g.broadcast_to(start, (steps,)), dtype)
    step, places = g.div(g.sub(end, start), steps - 1), g.iota(steps, start.dtype)
    rising, falling = g.add(start, g.mul(step, places)), g.sub(end, g.mul(step, g.sub(steps - 1, places)))
    return g.cast(g.select(g.less(places, steps // 2), rising, falling), dtype)


@converts(*overloads("logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor"))
def logspace(g: Converting, start: Any, end: Any, steps: int, base: float, **options: Any) -> Value:
    require(not g.result.dtype.is_half, "its exponents would be rounded to half floats; ask for float32")
    require(base > 0, "the powers of a negative base would depend on how its exponents are rounded")
    return g.binary(ops.POW, base, linspace(g, start, end, steps))


def _diagonal_numbers(g: Converting) -> Value:
    """For each place of the result's matrices, its column less its row."""
    rows, columns = g.result.shape[-2:]
    return g.sub(g.iota(columns), g.unsqueeze(g.iota(rows), 1))


@converts(aten.eye.default, aten.eye.m)
def eye(g: Converting, *sizes: Any, **options: Any) -> Value:
    return g.cast(g.equal(_diagonal_numbers(g), 0), g.result.dtype)


@converts(aten.tril.default)
def tril(g: Converting, x: Value, diagonal: int) -> Value:
    return g.select(g.greater(_diagonal_numbers(g), _within_int32(diagonal)), 0, x)


@converts(aten.triu.default)
def triu(g: Converting, x: Value, diagonal: int) -> Value:
    return g.select(g.less(_diagonal_numbers(g), _within_int32(diagonal)), 0, x)


def _within_int32(number: Any) -> Any:
    return number if isinstance(number, Sym) else min(max(number, -(2**31)), 2**31 - 1)
