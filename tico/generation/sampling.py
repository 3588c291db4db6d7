"""From logits to the next token, on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tico.errors import InputError

_LIKELY_TOKENS = 1024
"""These nearly always make up `top_p`, which saves sorting a whole vocabulary."""


class Logprobs(NamedTuple):
    """Of one new token, by the model's own logits, before any penalty or temperature."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, the best first."""


def logprobs_of(logits: Tensor, token: int, count: int) -> Logprobs:
    scores = logits.float().log_softmax(0)
    best, tokens = scores.topk(min(count, len(scores)))
    return Logprobs(token, float(scores[token]), dict(zip(tokens.tolist(), best.tolist())))


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float) and math.isfinite(item)


@dataclass
class Sampler:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        if not _is_number(self.temperature) or self.temperature < 0:
            raise InputError(f"temperature is {self.temperature!r}. Give 0 for the likeliest token, or more to sample.")
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise InputError(f"top_k is {self.top_k!r}. Give a whole number, 1 or more.")
        if not _is_number(self.top_p) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p!r}. Give a number above 0, up to 1.")
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise InputError("top_k and top_p only apply to sampling. Give a temperature above 0 too.")
        if self.seed is not None and (not isinstance(self.seed, int) or not 0 <= self.seed < 2**64):
            raise InputError(f"seed is {self.seed!r}. Give a whole number from 0 to 2**64 - 1.")
        if not _is_number(self.repetition_penalty) or not 0.01 <= self.repetition_penalty <= 100:
            raise InputError(f"repetition_penalty is {self.repetition_penalty!r}. Give 0.01 to 100, where 1 is none.")
        for name in ("presence_penalty", "frequency_penalty"):
            if not _is_number(penalty := getattr(self, name)) or not -2 <= penalty <= 2:
                raise InputError(f"{name} is {penalty!r}. Give a number from -2 to 2.")
        self._generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)

    def __call__(self, logits: Tensor, prompt: Sequence[int] = (), answer: Sequence[int] = ()) -> int:
        logits = self.penalized(logits, prompt, answer)
        if not self.temperature:
            return int(logits.argmax())
        return int(torch.multinomial(self.probabilities(logits), 1, generator=self._generator))

    def penalized(self, logits: Tensor, prompt: Sequence[int], answer: Sequence[int]) -> Tensor:
        """As in transformers, repetition counts the prompt. As in OpenAI's API, the other two do not."""
        if self.repetition_penalty != 1:
            seen = torch.tensor(list({*prompt, *answer}), device="cpu")
            scores, penalty = logits[seen].float(), self.repetition_penalty
            logits = logits.float().index_copy(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))
        if answer and (self.presence_penalty or self.frequency_penalty):
            seen, counts = torch.tensor(answer, device="cpu").unique(return_counts=True)
            logits = logits.float().index_add(0, seen, -self.presence_penalty - self.frequency_penalty * counts.float())
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        scores = (logits.double() - logits.max()) / self.temperature
        if self.top_k is None and self.top_p == 1:
            return scores.softmax(0)
        best, order = scores.topk(min(self.top_k or _LIKELY_TOKENS, len(scores)))
        shares = (best - (best if self.top_k else scores).logsumexp(0)).exp()
        if self.top_k is None and shares.sum() < self.top_p:
            shares, order = scores.softmax(0).sort(descending=True)
        shares = shares[shares.cumsum(0) - shares < self.top_p]
        return torch.zeros_like(scores).index_copy_(0, order[: len(shares)], shares / shares.sum())
