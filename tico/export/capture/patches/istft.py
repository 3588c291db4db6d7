"""`torch.istft`. A capture fails on an odd `n_fft`, and fixes the size in `length=x.shape[-1]`, a plain int to ATen."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("tico::istft", mutates_args=())
def _any_istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    options = center, normalized, onesided, length, return_complex
    return torch.istft(input, n_fft, hop_length, win_length, window, *options).contiguous()


ISTFT = torch.ops.tico.istft.default


def _by_name(args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = ISTFT._schema.arguments
    return (
        {one.name: one.default_value for one in parameters} | dict(zip((one.name for one in parameters), args)) | kwargs
    )


@_any_istft.register_fake
def _result(*args: Any, **kwargs: Any) -> Tensor:
    call = _by_name(args, kwargs)
    z, size, length = call["input"], call["n_fft"], call["length"]
    if length is None:
        length = (call["hop_length"] or size // 4) * (z.shape[-1] - 1) + (size % 2 if call["center"] else size)
    return z.new_empty(*z.shape[:-2], length, dtype=z.dtype if call["return_complex"] else z.dtype.to_real())


def _choice(args: Any, kwargs: Any) -> Any:
    call = _by_name(args, kwargs)
    is_hard = isinstance(call["length"], torch.SymInt) or (call["n_fft"] or 0) % 2
    return ISTFT if is_hard and call["input"].is_complex() else None


CHOICES = {torch.istft: _choice, Tensor.istft: _choice}
