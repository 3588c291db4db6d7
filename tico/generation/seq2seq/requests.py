"""The requests of an encoder-decoder, whose prompt goes to the encoder."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tico.errors import InputError
from tico.generation.engine.request import Request, Requests
from tico.generation.sampling import Sampler
from tico.generation.seq2seq.settings import pages_for, seq2seq_of
from tico.generation.settings import GRAIN, PAGE_SIZE, Settings, cache_shape
from tico.generation.text import Detokenizer, StopStrings, tokenizer_of
from tico.ir import Model


def give_source(request: Request, source: Any, start: int) -> Request:
    """`source` is what the encoder takes, with as many positions as the prompt. The decoder begins with `start`."""
    request.source = source
    request.context = [0] * (pages_for(len(request.prompt)) * PAGE_SIZE) + [start]
    return request


class Seq2SeqRequests(Requests):
    def __init__(self, model: Model, settings: Settings, cache_tokens: int | None) -> None:
        self._own = seq2seq_of(model)
        if not self._own.source_vocabulary:
            raise InputError("This file's encoder takes no text. Use tico.pipeline(), or `tt-export predict`.")
        in_the_file = (cache_shape(model)[0] - 1) * PAGE_SIZE
        self._room = -(-cache_tokens // GRAIN) * GRAIN if cache_tokens else in_the_file
        longest = self._own.longest_source
        advice = "export again with a larger --cache-size if the model has more positions"
        if longest > self._room - PAGE_SIZE:
            longest, advice = self._room - PAGE_SIZE, "give a larger cache_tokens (--cache-tokens)"
        limit = f"the encoder takes {longest} at most. Shorten the prompt, or {advice}."
        super().__init__(settings, tokenizer_of(model), self._own.source_vocabulary, longest, limit)

    def _request(
        self,
        tokens: list[int],
        sampler: Sampler,
        stops: StopStrings,
        ends: Collection[int],
        most: int | None,
        logprobs: int | None,
    ) -> Request:
        rules = self._own.rules
        most = most or rules.most_tokens or None
        if sampler.repetition_penalty == 1:
            sampler = replace(sampler, repetition_penalty=rules.repetition_penalty)

        def choose(logits: Tensor, prompt: Sequence[int], answer: Sequence[int]) -> int:
            return sampler(rules.applied(logits, [rules.start], answer, prompt, most), [rules.start], answer)

        positions = min(self._own.longest_answer, self._room - pages_for(len(tokens)) * PAGE_SIZE)
        text = Detokenizer(self.tokenizer, [])
        request = Request(tokens, choose, text, stops, ends, most, len(tokens) + positions - 1, logprobs)
        return give_source(request, tokens, rules.start)
