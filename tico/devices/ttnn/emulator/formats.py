"""The device's number formats. The emulator holds floats as float32 and integers as int64."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from tico.devices.ttnn.execution.transfers import rounds_floats
from tico.program.specs import BFLOAT4_B, BFLOAT8_B, BFLOAT16, FLOAT32, INT32, UINT16, UINT32, DataType

_BLOCK = 16
_MAGNITUDE_BITS = {BFLOAT8_B: 7, BFLOAT4_B: 3}
_UNSIGNED_MASKS = {UINT32: 0xFFFFFFFF, UINT16: 0xFFFF}


@contextmanager
def float32_everywhere() -> Iterator[None]:
    """Let every float format hold any float32. A Program that is still wrong is not wrong by its formats."""
    token = rounds_floats.set(False)
    try:
        yield
    finally:
        rounds_floats.reset(token)


def rounded(data: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """The numbers that `dtype` holds for `data`. Integers wrap."""
    if dtype is FLOAT32 or (dtype.is_float and not rounds_floats.get()):
        return data.float()
    if dtype is BFLOAT16:
        return data.bfloat16().float()
    if dtype.is_block_float:
        return _block_float(data.float(), _MAGNITUDE_BITS[dtype])
    if dtype is INT32:
        return data.long().int().long()
    return data.long() & _UNSIGNED_MASKS[dtype]


def poison(shape: tuple[int, ...], dtype: DataType) -> torch.Tensor:
    """Numbers that no test mistakes for a result."""
    return torch.full(shape, torch.nan if dtype.is_float else 0x5EAD, device="cpu")


def _block_float(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Sixteen neighbours in a row share their largest exponent, and each keeps a sign and `bits` of magnitude."""
    width = data.shape[-1] if data.ndim else 1
    rows = F.pad(data.reshape(-1, width), (0, -width % _BLOCK))
    raw = rows.contiguous().view(torch.int32).reshape(-1, _BLOCK)
    exponent = (raw >> 23) & 0xFF
    shared = exponent.amax(1, keepdim=True)
    # Aligning drops the low bits first; only then comes the rounding to nearest even, which saturates.
    aligned = ((raw & 0x7FFFFF) | 0x800000) >> (shared - exponent).clamp(max=31)
    magnitude = (aligned.float() / (1 << (24 - bits))).round().clamp(max=(1 << bits) - 1)
    magnitude = torch.where(exponent == 0, 0.0, magnitude)
    # Back to float32 by arithmetic on the exponent field, so that infinity and NaN come out as in ttnn.
    widened = magnitude.view(torch.int32)
    field = ((widened >> 23) + shared - (127 + bits - 1)).clamp(min=0)
    result = torch.where(magnitude == 0, 0, (raw & -0x80000000) | (field << 23) | (widened & 0x7FFFFF))
    return result.view(torch.float32).reshape(rows.shape)[:, :width].reshape(data.shape)
