"""The host's side of uploads and downloads: shapes, dtypes, and the checks that keep integers exact."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar

import torch

from tico.devices.ttnn.device import warn
from tico.errors import InputError
from tico.program.specs import BFLOAT4_B, BFLOAT8_B, BFLOAT16, FLOAT32, INT32, UINT16, UINT32, Spec
from tico.program.steps import HostTensor

# For each format: the torch dtype that ttnn is given, and the integers that arrive exactly.
_FORMATS = {
    FLOAT32: (torch.float32, -(2**24), 2**24),
    BFLOAT16: (torch.bfloat16, -256, 256),
    BFLOAT8_B: (torch.float32, -127, 127),
    BFLOAT4_B: (torch.float32, -7, 7),
    INT32: (torch.int32, -(2**31), 2**31 - 1),
    UINT32: (torch.int32, 0, 2**31 - 1),
    UINT16: (torch.int32, 0, 2**16 - 1),
}

_BLOCK_ELEMENTS = 1 << 17

rounds_floats = ContextVar("rounds_floats", default=True)
"""False while the emulator tries a Program with float32 in place of every float format."""


def to_device(data: torch.Tensor, spec: Spec, name: str, bounds: tuple[int, int] | None = None) -> torch.Tensor:
    """`data` in the shape and dtype that a device takes for `spec`. It may share memory with `data`."""
    return converter(spec, name, bounds)(data)


def converter(spec: Spec, name: str, bounds: tuple[int, int] | None = None) -> Callable[[torch.Tensor], torch.Tensor]:
    """`to_device`, with what follows from the spec worked out once."""
    dtype, lowest, highest = _FORMATS[spec.dtype]
    shape, is_float = spec.shape, spec.dtype.is_float
    if is_float and not rounds_floats.get():
        dtype = torch.float32

    def convert(data: torch.Tensor) -> torch.Tensor:
        given = data.dtype
        rounds = is_float and given.is_floating_point
        if not rounds and given is not torch.bool and data.numel():
            _check_range(data, name, bounds, (lowest, highest), spec)
        result = _contiguous(data, dtype)
        # A sum is the quickest way to learn that nothing has overflowed.
        if rounds and given is not dtype and not math.isfinite(result.sum()):
            _saturate(result, data)
            if dtype is torch.bfloat16 and result.isnan().any():
                warn(
                    f"{name} holds NaN, which this device's bfloat16 kernels turn into an infinity or a number. "
                    'Replace it in the model, as with torch.nan_to_num, or run on device="cpu".'
                )
        return result if result.shape == shape else result.view(shape)

    return convert


def _contiguous(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if data.is_contiguous():
        return data.to(dtype)
    result = torch.empty(data.shape, dtype=dtype, device="cpu")
    # A transposed matrix is copied four times as fast in blocks that stay in the cache.
    axis = max(range(data.ndim), key=lambda axis: data.stride(axis) * (data.shape[axis] > 1))
    width = max(32, _BLOCK_ELEMENTS * data.shape[axis] // data.numel())
    for target, block in zip(result.split(width, axis), data.split(width, axis)):
        target.copy_(block)
    return result


def exact_range(spec: Spec) -> tuple[int, int]:
    return _FORMATS[spec.dtype][1:]


def blank(spec: Spec) -> torch.Tensor:
    """What stands in for an upload whose numbers do not exist."""
    return torch.zeros(spec.shape, dtype=_FORMATS[spec.dtype][0], device="cpu")


def to_host(data: torch.Tensor, tensor: HostTensor) -> torch.Tensor:
    return data.to(getattr(torch, tensor.dtype)).reshape(tensor.shape)


def zeros(tensor: HostTensor, device: str = "cpu") -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=getattr(torch, tensor.dtype), device=device)


def _check_range(
    data: torch.Tensor, name: str, bounds: tuple[int, int] | None, exact: tuple[int, int], spec: Spec
) -> None:
    for extreme in torch.aminmax(data):
        number = extreme.item()
        if bounds and not bounds[0] <= number <= bounds[1]:
            raise InputError(f"{name} holds the index {number}, but only {bounds[0]} to {bounds[1]} exist.")
        if not exact[0] <= number <= exact[1]:
            raise InputError(
                f"{name} holds {number}, outside the range of the device's {spec.dtype.name.lower()} "
                f'({exact[0]} to {exact[1]}). Keep it within that range, or run on device="cpu".'
            )


def _saturate(result: torch.Tensor, data: torch.Tensor) -> None:
    # Attention masks hold float32's lowest, which rounds to -inf and would make NaN of `0 * mask`.
    limit = torch.finfo(result.dtype).max
    torch.where(data.isinf(), result, result.clamp(-limit, limit), out=result)
