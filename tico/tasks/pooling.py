"""From the vectors of a text's tokens to one vector, in each of sentence-transformers' ways."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Pooling(NamedTuple):
    flag: str
    """What follows `pooling_mode_` in an older configuration."""
    batched: Callable[[Tensor, Tensor], Tensor]
    """Of vectors [rows, tokens, width] and a float mask [rows, tokens]. It is exported, so it indexes by no value."""
    plain: Callable[[Tensor, int], Tensor]
    """Of one text's vectors [tokens, width], from a given token on. The check after an export uses it."""


def _sum(vectors: Tensor, weights: Tensor) -> Tensor:
    return (vectors * weights[:, :, None]).sum(1)


def _mean(vectors: Tensor, weights: Tensor) -> Tensor:
    return _sum(vectors, weights) / weights.sum(1, keepdim=True)


def _places(count: int) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.float32)


POOLINGS = {
    "cls": Pooling(
        "cls_token",
        lambda vectors, mask: _sum(vectors, mask * (1 - pad(mask, (1, 0))[:, :-1])),
        lambda vectors, start: vectors[start],
    ),
    "max": Pooling(
        "max_tokens",
        lambda vectors, mask: (vectors + (mask[:, :, None] - 1) * 1e9).amax(1),
        lambda vectors, start: vectors[start:].amax(0),
    ),
    "mean": Pooling("mean_tokens", _mean, lambda vectors, start: vectors[start:].mean(0)),
    "mean_sqrt_len_tokens": Pooling(
        "mean_sqrt_len_tokens",
        lambda vectors, mask: _sum(vectors, mask) * mask.sum(1, keepdim=True).rsqrt(),
        lambda vectors, start: vectors[start:].sum(0) / (len(vectors) - start) ** 0.5,
    ),
    "weightedmean": Pooling(
        "weightedmean_tokens",
        lambda vectors, mask: _mean(vectors, mask * _places(mask.shape[1])),
        lambda vectors, start: (weights := _places(len(vectors))[start:]) @ vectors[start:] / weights.sum(),
    ),
    "lasttoken": Pooling(
        "lasttoken",
        lambda vectors, mask: _sum(vectors, mask * (1 - pad(mask, (0, 1))[:, 1:])),
        lambda vectors, start: vectors[-1],
    ),
}
"""In the order in which an older configuration joins several."""
