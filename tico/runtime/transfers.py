"""The host's side of uploads and downloads: shapes, dtypes, and the checks that keep integers exact."""

from __future__ import annotations

import torch

from tico.errors import InputError
from tico.lowering.program import HostTensor
from tico.lowering.specs import BFLOAT4_B, BFLOAT8_B, BFLOAT16, FLOAT32, INT32, UINT16, UINT32, Spec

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


def to_device(data: torch.Tensor, spec: Spec, name: str, bounds: tuple[int, int] | None = None) -> torch.Tensor:
    """`data` in the shape and dtype that a device takes for `spec`. It may share memory with `data`."""
    dtype, lowest, highest = _FORMATS[spec.dtype]
    if data.numel() and data.dtype is not torch.bool:
        if not data.is_floating_point() or not spec.dtype.is_float:
            _check_range(data, name, bounds, (lowest, highest), spec)
        elif data.dtype is not dtype:
            data = _saturated(data, torch.finfo(dtype).max)
    return data.to(dtype, memory_format=torch.contiguous_format).reshape(spec.shape).contiguous()


def exact_range(spec: Spec) -> tuple[int, int]:
    return _FORMATS[spec.dtype][1:]


def blank(spec: Spec) -> torch.Tensor:
    """What stands in for an upload whose numbers do not exist."""
    return torch.zeros(spec.shape, dtype=_FORMATS[spec.dtype][0])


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


def _saturated(data: torch.Tensor, limit: float) -> torch.Tensor:
    # Attention masks hold float32's lowest, which would round to -inf and make NaN of `0 * mask`.
    if torch.finfo(data.dtype).max <= limit:
        return data
    lowest, highest = torch.aminmax(data)
    if -limit <= lowest.item() and highest.item() <= limit:
        return data
    return torch.where(data.isinf(), data, data.clamp(-limit, limit))
