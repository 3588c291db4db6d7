"""The part of a model's generation config that decides its greedy output."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tico.errors import TicoWarning
from tico.generation.capture.attention import refusal
from tico.support.arguments import as_tuple

_NOT_FOLLOWED = {
    "num_beams": 1,
    "do_sample": False,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1.0,
}
"""Each with the value that changes nothing."""


@dataclass(frozen=True)
class Rules:
    start: int
    """The decoder's first token. It is no part of the answer."""
    ends: list[int]
    forced_first: list[int]
    forced_last: list[int]
    """An answer that reaches its most tokens ends with one of these, if there are any."""
    suppressed: list[int]
    suppressed_first: list[int]
    banned: list[list[int]]
    """Runs of tokens."""
    fewest_tokens: int
    most_tokens: int
    """0 if the model names no limit."""
    no_repeat: int
    no_copy: int
    """No run of so many tokens comes twice in the answer, or is taken from the source. 0 switches either off."""
    repetition_penalty: float

    def tokens(self) -> list[int]:
        lists = self.ends, self.forced_first, self.forced_last, self.suppressed, self.suppressed_first, *self.banned
        return [self.start, *(token for tokens in lists for token in tokens)]

    def applied(
        self, logits: Tensor, before: Sequence[int], answer: Sequence[int], source: Sequence[int], most: int | None
    ) -> Tensor:
        """A copy with -inf for each token that may not come next. The decoder has read `before`, and then `answer`."""
        if self.forced_last and len(answer) + 1 == most:
            return only(logits, self.forced_last)
        if self.forced_first and not answer:
            return only(logits, self.forced_first)
        read = [*before, *answer]
        barred = [run[-1] for run in self.banned if len(run) == 1 or read[1 - len(run) :] == run[:-1]]
        barred += [*_completing(read, read, self.no_repeat), *_completing(source, read, self.no_copy)]
        barred += self.suppressed_first if len(answer) == bool(self.forced_first) else []
        barred += self.ends if len(answer) < self.fewest_tokens else []
        logits = logits.index_fill(0, self._suppressed, -math.inf)
        logits[[token for token in barred if token < len(logits)]] = -math.inf
        return logits

    @cached_property
    def _suppressed(self) -> Tensor:
        return torch.tensor(self.suppressed, dtype=torch.int64, device="cpu")


def only(logits: Tensor, tokens: Sequence[int]) -> Tensor:
    kept = torch.full_like(logits, -math.inf)
    kept[list(tokens)] = logits[list(tokens)]
    return kept


def _completing(text: Sequence[int], read: list[int], size: int) -> Iterator[int]:
    """The tokens with which `read` would end in a run of `size` that is in `text`."""
    if 0 < size <= len(read) + 1:
        start = read[len(read) + 1 - size :]
        yield from (text[end] for end in range(size - 1, len(text)) if text[end + 1 - size : end] == start)


def rules_of(model: Any, vocabulary: int) -> Rules:
    """It warns of the settings that it leaves out."""
    config = model.generation_config

    def setting(name: str, default: Any = None) -> Any:
        return default if (found := getattr(config, name, None)) is None else found

    def tokens(name: str) -> list[int]:
        return [int(token) for token in as_tuple(setting(name, ())) if 0 <= token < vocabulary]

    starts, ends = tokens("decoder_start_token_id") or tokens("bos_token_id"), tokens("eos_token_id")
    if len(starts) != 1:
        raise refusal(model, "its generation_config has no decoder_start_token_id")
    if left_out := [f"{name}={setting(name)}" for name, idle in _NOT_FOLLOWED.items() if setting(name, idle) != idle]:
        message = f"The file does not follow {', '.join(left_out)} of the model's generation_config"
        warnings.warn(f"{message}. It takes the likeliest token, or samples if asked to.", TicoWarning, stacklevel=2)
    return Rules(
        start=starts[0],
        ends=ends,
        forced_first=tokens("forced_bos_token_id"),
        forced_last=tokens("forced_eos_token_id"),
        suppressed=tokens("suppress_tokens"),
        suppressed_first=tokens("begin_suppress_tokens"),
        banned=[list(run) for run in setting("bad_words_ids", ()) if run and not (len(run) == 1 and run[0] in ends)],
        fewest_tokens=setting("min_new_tokens", max(setting("min_length", 0) - 1, 0)),
        most_tokens=setting("max_new_tokens", max(setting("max_length", 0) - 1, 0)),
        no_repeat=setting("no_repeat_ngram_size", 0),
        no_copy=setting("encoder_no_repeat_ngram_size", 0),
        repetition_penalty=float(setting("repetition_penalty", 1.0)),
    )
