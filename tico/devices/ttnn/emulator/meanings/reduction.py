"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tico.devices.ttnn.emulator.table import emulates

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "argmax": torch.argmax,
}


def _reduce(function: Callable[..., Tensor], x: Tensor, dim: Any, keepdim: bool = False, **configs: Any) -> Tensor:
    return function(x, dim, keepdim)


for _name, _function in _REDUCTIONS.items():
    emulates(f"ttnn.{_name}")(partial(_reduce, _function))

emulates("ttnn.cumsum")(lambda x, dim: x.cumsum(dim))


@emulates("ttnn.sort")
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Tensor, ...]:
    return tuple(x.sort(dim=dim, descending=descending, stable=True))
