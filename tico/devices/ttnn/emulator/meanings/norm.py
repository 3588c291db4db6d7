"""Normalisations and softmax."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.ttnn.emulator.table import emulates


def _norm(
    normalise: Callable[..., Tensor],
    x: Tensor,
    *,
    epsilon: float = 1e-12,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual_input_tensor: Tensor | None = None,
    **configs: Any,
) -> Tensor:
    if residual_input_tensor is not None:
        x = x + residual_input_tensor
    result = normalise(x, x.shape[-1:], None if weight is None else weight.flatten(), eps=epsilon)
    return result if bias is None else result.add_(bias.flatten())


emulates("ttnn.layer_norm")(partial(_norm, F.layer_norm))
emulates("ttnn.rms_norm")(partial(_norm, F.rms_norm))


@emulates("ttnn.softmax")
def softmax(x: Tensor, dim: int = -1, **configs: Any) -> Tensor:
    # On a chip a row of -inf comes out uniform, not as NaN.
    return x.masked_fill(x.amax(dim, keepdim=True) == -torch.inf, 0).softmax(dim)
