"""Functions that move elements. An index out of range is a Fault, where a chip would read other memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.ttnn.emulator.table import Fault, emulates


@emulates("ttnn.to_layout")
@emulates("ttnn.to_memory_config")
@emulates("ttnn.clone")
@emulates("ttnn.copy")
@emulates("ttnn.fill_implicit_tile_padding")
def same_numbers(x: Tensor, *where_to: Any) -> Tensor:
    return x


emulates("ttnn.reshape")(lambda x, shape: x.reshape(shape))
emulates("ttnn.permute")(lambda x, dims: x.permute(dims))
emulates("ttnn.concat")(lambda tensors, dim: torch.cat(tensors, dim))
emulates("ttnn.repeat")(lambda x, repeats: x.repeat(repeats))
emulates("ttnn.expand")(lambda x, shape: x.expand(shape))


@emulates("ttnn.slice")
def slice_(x: Tensor, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None) -> Tensor:
    return x[tuple(map(slice, starts, ends, steps or [1] * x.ndim))]


@emulates("ttnn.pad")
def pad(x: Tensor, padding: Sequence[Sequence[int]], value: float) -> Tensor:
    return F.pad(x, [side for pair in reversed(padding) for side in pair], value=value)


def _checked(index: Tensor, size: int) -> Tensor:
    for extreme in torch.aminmax(index):
        if not 0 <= extreme < size:
            raise Fault(f"the index {int(extreme.int())} is out of range for a dimension of size {size}")
    return index


@emulates("ttnn.embedding")
def embedding(indices: Tensor, table: Tensor, *, layout: Any = None) -> Tensor:
    return F.embedding(_checked(indices, len(table)), table)


@emulates("ttnn.gather")
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.gather(dim, _checked(index, x.shape[dim]))


@emulates("ttnn.scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter_add(dim, _checked(index, x.shape[dim]), source)
