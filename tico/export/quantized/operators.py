"""Converters for PT2E's and torchao's operators, and for fake quantisation.

The first two sets exist only once the model has imported their library, so they are registered by name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tico.export.quantized.affine import dequantize, quantize
from tico.export.registry import ATEN_DECOMPOSITIONS, CONVERTERS, Converting, Function, aten, converts, require
from tico.ir import Dim, DType, Value

Number = Value | float
_BY_NAME: dict[str, tuple[dict[Any, Any], Callable[..., Any]]] = {}


def _named(table: dict[Any, Any], *names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _BY_NAME.update((name if "." in name else f"quantized_decomposed.{name}", (table, function)) for name in names)
        return function

    return register


_converts, _decomposes = partial(_named, CONVERTERS), partial(_named, ATEN_DECOMPOSITIONS)


def register_loaded_operators() -> None:
    """A converter that the user has registered stays."""
    for name, (table, function) in _BY_NAME.items():
        library, _, operator = name.partition(".")
        packet: Any = getattr(getattr(torch.ops, library), operator, None)
        for overload in packet.overloads() if packet is not None else ():
            table.setdefault(getattr(packet, overload), function)


def _scale(g: Converting, scale: Number) -> Value:
    return scale if isinstance(scale, Value) else g.constant(scale, DType.FLOAT64)


def _zero(g: Converting, zero: Number | None) -> Value | None:
    return zero if zero is None or isinstance(zero, Value) else g.constant(zero, DType.INT64)


def _limit(limit: Number) -> int:
    number = limit.scalar if isinstance(limit, Value) else limit
    require(number is not None, "its range of codes is computed from an input")
    return int(number)


def _by_channel(x: Value, axis: int) -> list[Dim]:
    return [1 if place == axis % x.rank else size for place, size in enumerate(x.shape)]


def _by_group(x: Value, length: Dim) -> list[Dim]:
    fits = isinstance(length, int) and isinstance(x.shape[-1], int) and length < x.shape[-1]
    return [*(1,) * (x.rank - 1), length if fits else x.shape[-1]]


def _codes(g: Converting, x: Value, scale: Number, zero: Number | None, block: Any, low: Number, high: Number) -> Value:
    return quantize(g, x, _scale(g, scale), _zero(g, zero), block, _limit(low), _limit(high))


def _numbers(g: Converting, codes: Value, scale: Number, zero: Number | None, block: Any) -> Value:
    return g.cast(dequantize(g, codes, _scale(g, scale), _zero(g, zero), block), g.result.dtype)


@_converts("quantize_per_tensor")
def quantize_per_tensor(g: Converting, x: Value, scale: Number, zero: Number, low: Any, high: Any, _: Any) -> Value:
    return g.cast(_codes(g, g.widen(x), scale, zero, x.shape, low, high), g.result.dtype)


@_converts("dequantize_per_tensor")
def dequantize_per_tensor(g: Converting, codes: Value, scale: Number, zero: Number, *_: Any, **__: Any) -> Value:
    return _numbers(g, codes, scale, zero, codes.shape)


@_converts("quantize_per_channel")
def quantize_per_channel(
    g: Converting, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, _: Any
) -> Value:
    return g.cast(_codes(g, g.widen(x), scales, zeros, _by_channel(x, axis), low, high), g.result.dtype)


@_converts("dequantize_per_channel")
def dequantize_per_channel(
    g: Converting, codes: Value, scales: Value, zeros: Value | None, axis: int, *_: Any, **__: Any
) -> Value:
    return _numbers(g, codes, scales, zeros, _by_channel(codes, axis))


@_converts("quantize_per_token", "quantize_per_channel_group")
def quantize_rows(
    g: Converting, x: Value, scales: Value, zeros: Value, low: int, high: int, _: Any, length: int | None = None
) -> Value:
    return g.cast(_codes(g, x, scales, zeros, _by_group(x, length or x.shape[-1]), low, high), g.result.dtype)


@_converts("dequantize_per_token")
def dequantize_per_token(g: Converting, codes: Value, scales: Value, zeros: Value, *_: Any) -> Value:
    return _numbers(g, codes, scales, zeros, _by_group(codes, codes.shape[-1]))


@_converts("dequantize_per_channel_group")
def dequantize_groups(g: Converting, codes: Value, scales: Value, zeros: Value | None, *others: Any) -> Value:
    *_, length, _ = others
    return _numbers(g, codes, scales, zeros, _by_group(codes, length))


@_converts("torchao.quantize_affine")
def quantize_affine(
    g: Converting, x: Value, block: Any, scales: Value, zeros: Value | None, dtype: DType, low: Any, high: Any
) -> Value:
    limits = torch.iinfo(dtype.to_torch())
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return g.cast(_codes(g, x, scales, zeros, block, low, high), g.result.dtype)


@_converts("torchao.dequantize_affine")
def dequantize_affine(g: Converting, codes: Value, block: Any, scales: Value, zeros: Value | None, *_: Any) -> Value:
    return _numbers(g, codes, scales, zeros, block)


def _faked(g: Converting, x: Value, scale: Number, zero: Number, block: Any, low: int, high: int) -> Any:
    """The variants with several results also give a mask for the gradient."""
    require(len(g.results) == 1 or not g.wanted(1), "its mask is for training")
    require(not isinstance(zero, Value) or zero.dtype.is_integer, "its zero points are floats; make them int32")
    scale = g.cast(_scale(g, scale), DType.FLOAT32)
    result = _numbers(g, _codes(g, g.cast(x, DType.FLOAT32), scale, zero, block, low, high), scale, zero, block)
    return result if len(g.results) == 1 else [result, None]


@converts(
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine.tensor_qparams,
    aten.fake_quantize_per_tensor_affine_cachemask.default,
)
def fake_per_tensor(g: Converting, x: Value, scale: Number, zero: Number, low: int, high: int) -> Any:
    return _faked(g, x, scale, zero, x.shape, low, high)


@converts(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_if_enabled(g: Converting, x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int) -> Any:
    result, mask = _faked(g, x, scale, zero, x.shape, low, high)
    return [g.select(g.reshape(g.greater(enabled, 0), ()), result, x), mask]


@_converts("fake_quant_per_channel")
@converts(aten.fake_quantize_per_channel_affine.default, aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_per_channel(g: Converting, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int) -> Any:
    return _faked(g, x, scales, zeros, _by_channel(x, axis), low, high)


# Scales that a model chooses in each call, from the range of an activation.


def _range_with_zero(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    return x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)


@_decomposes("choose_qparams")
def choose_for_tensor(x: Tensor, low: int, high: int, smallest: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(x.reshape(-1), 0)
    scale = ((most - least) / (high - low)).float().clamp(min=smallest)
    return scale.double(), (low - (least / scale).round()).clamp(low, high).long()


@_decomposes("choose_qparams_symmetric")
def choose_symmetric(x: Tensor, low: int, high: int, smallest: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax().reshape(1) / ((high - low) / 2)).float().clamp(min=smallest)
    return scale.double(), torch.full_like(scale, 128 * (dtype is torch.uint8), dtype=torch.int64)


@_decomposes("choose_qparams_per_token")
def choose_symmetric_for_tokens(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    return scale.double(), torch.zeros_like(scale, dtype=torch.int64)


@_decomposes("choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl")
def choose_for_tokens(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(x, -1)
    scale = ((most - least) / 255).clamp(min=torch.finfo(torch.float32).eps)
    zero = torch.where(least + most > scale, -128 - least / scale, 127 - most / scale)
    return scale.double(), zero.clamp(-128, 127).round().long()


@_decomposes("torchao.choose_qparams_affine")
def choose_affine(*args: Any, **kwargs: Any) -> Any:
    """torch's default table is listed once, perhaps before torchao was imported."""
    return torch.ops.torchao.choose_qparams_affine.default.decompose(*args, **kwargs)
