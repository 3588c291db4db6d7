"""Rounding one weight to integers, with the scale that suits each group of its numbers best."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tico.ir import Data, TensorData
from tico.ir.data import tensor_chunks
from tico.ir.spool import Spool, release_pages

_PEAKS = {8: (128, 127, 126, 125, 124, 123, 122, 120), 4: (8, 9, 8.6, 8.3, 7.7, 7.4, 7, 6.5)}
"""The codes that a group's largest number is tried at. Each moves the other numbers to other places between steps."""
_NUMBERS_AT_ONCE = 1 << 17
_SMALLEST_SCALE = 2.0**-126


class Rounded(NamedTuple):
    codes: Data
    scales: Data
    bits: int


def group_length(inputs: int, wanted: int) -> int:
    """A divisor of `inputs` near `wanted`. 0 asks for all of them."""
    if not wanted or wanted >= inputs:
        return inputs
    near = (*range(wanted, (wanted - 1) // 2, -1), *range(wanted + 1, inputs + 1))
    return next(length for length in near if inputs % length == 0)


def _candidates(groups: Tensor, bits: int) -> Iterator[Tensor]:
    low, high = groups.aminmax(dim=2, keepdim=True)
    for peak in _PEAKS[bits]:
        if groups.shape[1] == 1:  # Circle's own scales are positive, and its codes symmetric
            yield (torch.maximum(-low, high) / (peak - 1)).clamp_(min=_SMALLEST_SCALE)
        else:  # the largest number takes the negative side, which has one code more
            scales = (torch.where(-low > high, low, high) / -peak).bfloat16().float()
            yield scales.where(scales.abs() >= _SMALLEST_SCALE, _SMALLEST_SCALE)


def _codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    highest = (1 << (bits - 1)) - 1
    return (groups / scales).round_().clamp_(-highest - (groups.shape[1] > 1), highest)


def _best_scales(groups: Tensor, importance: Tensor, bits: int) -> Tensor:
    tried = list(_candidates(groups, bits))
    errors = [
        _codes(groups, scales, bits).mul_(scales).sub_(groups).square_().mul_(importance).sum(2, keepdim=True)
        for scales in tried
    ]
    return torch.stack(tried).gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]


def round_weight(weight: Data, axes: range, bits: int, group: int, importance: Tensor | None, spool: Spool) -> Rounded:
    """`axes` are those that a product sums over, and groups run along them. `importance` has a number for each term.

    With one group the codes keep the weight's shape. Otherwise those axes become two: the groups, and their numbers.
    """
    before, inputs, after = weight.shape[: axes.start], weight.shape[axes.start : axes.stop], weight.shape[axes.stop :]
    length = group_length(count := math.prod(inputs), group)
    shape = (math.prod(before), count // length, length, math.prod(after))
    shares = (torch.ones(count, device="cpu") if importance is None else importance).view(1, *shape[1:3], 1)
    scales = torch.empty((*shape[:2], 1, shape[3]), device="cpu")
    step = max(1, _NUMBERS_AT_ONCE // math.prod(shape[1:]))

    def chunks() -> Iterator[memoryview]:
        for part, chosen in zip(weight.tensor().reshape(shape).split(step), scales.split(step)):
            chosen.copy_(_best_scales(groups := part.float(), shares, bits))
            yield from tensor_chunks(_codes(groups, chosen, bits).to(torch.int8))
        release_pages()

    codes = spool.store(chunks, weight.shape, torch.int8)
    if length == count:
        return Rounded(TensorData(codes), TensorData(scales.view(*before, *(1,) * len(inputs), *after)), bits)
    codes, scales = codes.view(*before, -1, length, *after), scales.view(*before, -1, 1, *after)
    return Rounded(TensorData(codes), TensorData(scales.bfloat16()), bits)
