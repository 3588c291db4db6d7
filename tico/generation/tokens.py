"""From tokens to logits on a session, and from logits to the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tico.errors import DeviceError, InputError
from tico.generation.settings import settings_of
from tico.runtime.session import Session, loaded_model

_tensor = partial(torch.tensor, device="cpu")


def prefill(session: Session, tokens: Sequence[int]) -> Tensor:
    """Fill the cache from its start, a block at a time. Returns the logits that follow the last token."""
    model = loaded_model(session).model
    block = model.entries["prefill"].graph.inputs[0].static_shape[1]
    latest = settings_of(model).cache_size - block
    for start in range(0, len(tokens), block):
        start = min(start, latest)  # a block that would overhang the cache repeats some tokens instead
        part = list(tokens[start : start + block])
        ids = _tensor([part + [0] * (block - len(part))])
        logits = session.run((ids, _tensor([start]), _tensor([len(part) - 1])), entry="prefill")
    return logits[0]


def decode(session: Session, token: int, position: int) -> Tensor:
    return session.run((_tensor([[token]]), _tensor([position])), entry="decode")[0]


@dataclass
class Sampler:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, int | float) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature is {self.temperature!r}. Give 0 for the likeliest token, or more to sample.")
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise InputError(f"top_k is {self.top_k!r}. Give a whole number, 1 or more.")
        if not isinstance(self.top_p, int | float) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p!r}. Give a number above 0, up to 1.")
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise InputError("top_k and top_p only apply to sampling. Give a temperature above 0 too.")
        if self.seed is not None and (not isinstance(self.seed, int) or not 0 <= self.seed < 2**64):
            raise InputError(f"seed is {self.seed!r}. Give a whole number from 0 to 2**64 - 1.")
        self._generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)

    def __call__(self, logits: Tensor) -> int:
        if not logits.max().isfinite():
            raise DeviceError("The model's logits are not finite. Try a higher precision, or export in float32.")
        if not self.temperature:
            return int(logits.argmax())
        return int(torch.multinomial(self.probabilities(logits), 1, generator=self._generator))

    def probabilities(self, logits: Tensor) -> Tensor:
        scores, order = ((logits.double() - logits.max()) / self.temperature).sort(descending=True)
        shares = scores[: self.top_k].softmax(0)
        shares = shares[shares.cumsum(0) - shares < self.top_p]
        return torch.zeros_like(scores).index_copy_(0, order[: len(shares)], shares / shares.sum())
