"""One prompt and its answer: choosing each token, making text of it, and knowing when to stop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from tico.errors import InputError
from tico.generation.sampling import Logprobs, Sampler, logprobs_of
from tico.generation.settings import Settings
from tico.generation.text import Detokenizer, Prompt, StopStrings, encode

Deliver = Callable[[str | None], object]
"""Gets the text of each new token, which may be empty, and at the end None. It is called by whoever runs the model."""

_MOST_LOGPROBS = 20


class Request:
    def __init__(
        self,
        prompt: list[int],
        sampler: Callable[[Tensor, Sequence[int], Sequence[int]], int],
        text: Detokenizer,
        stops: StopStrings,
        stop_tokens: Collection[int],
        most: int | None,
        longest: int,
        logprobs: int | None,
    ) -> None:
        self.prompt = self.context = prompt
        """`context` is what the cache holds before the answer. It differs only if there is a `source`."""
        self.source: Any = None
        """What the encoder takes, if the model has one."""
        self.answer: list[int] = []
        self.pieces: list[str] = []
        self.logprobs: list[Logprobs] = []
        self.stop_reason: str | None = None
        self.error: BaseException | None = None
        self.is_cancelled = False
        """Any thread may set it. The scheduler then ends the request."""
        self.has_ended = False
        self.deliver: Deliver = lambda piece: None
        self._sampler, self._text, self._stops, self._stop_tokens = sampler, text, stops, stop_tokens
        self._most, self._longest, self._top = most, longest, logprobs

    def choose(self, logits: Tensor) -> int:
        """Add the next token. The request may end with it."""
        token = self._sampler(logits, self.prompt, self.answer)
        if self._top is not None:
            self.logprobs.append(logprobs_of(logits, token, self._top))
        self.answer.append(token)
        reason = self._reason_to_stop(token)
        text = "" if reason == "stop_token" else self._text.add(token)
        piece = self._stops.add(text + self._text.rest() if reason else text, is_last=bool(reason))
        self.stop_reason = "stop_string" if self._stops.found else reason
        self.pieces.append(piece)
        self.deliver(piece)
        return token

    def end(self, error: BaseException | None = None) -> None:
        if not self.has_ended:
            self.error, self.has_ended = error, True
            self.stop_reason = self.stop_reason or ("cancelled" if error is None else "error")
            self.deliver(None)

    def _reason_to_stop(self, token: int) -> str | None:
        if token in self._stop_tokens:
            return "stop_token"
        if len(self.answer) == self._most:
            return "max_new_tokens"
        return "cache_full" if len(self.prompt) + len(self.answer) > self._longest else None


class Requests:
    """Makes requests for one model, and refuses bad ones before they can meet any other."""

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary: int, longest: int, limit: str) -> None:
        """`limit` says why a sequence can be no longer, and what to do about it."""
        self.settings, self.tokenizer, self.longest = settings, tokenizer, longest
        self._vocabulary, self._limit = vocabulary, limit

    def new(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool | None = None,
        stop: str | Sequence[str] = (),
        stop_tokens: Sequence[int] | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logprobs: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> Request:
        """`tico.generate` explains the arguments."""
        if unknown:
            raise InputError(f"Generation has no option {min(unknown)!r}. See help(tico.generate) for those it has.")
        if max_new_tokens is not None and (not isinstance(max_new_tokens, int) or max_new_tokens < 1):
            raise InputError(f"max_new_tokens is {max_new_tokens!r}. Give a whole number, 1 or more.")
        if logprobs is not None and (type(logprobs) is not int or not 0 <= logprobs <= _MOST_LOGPROBS):
            raise InputError(f"logprobs is {logprobs!r}. Give the number of alternatives, from 0 to {_MOST_LOGPROBS}.")
        if stop_tokens is not None and not (isinstance(stop_tokens, Sequence) and {*map(type, stop_tokens)} <= {int}):
            raise InputError(f"stop_tokens is {stop_tokens!r}. Give a list of token ids. For text, use stop.")
        if template_args is not None and not isinstance(template_args, Mapping):
            raise InputError("template_args is no mapping. Give the template's variables by name.")
        sampler = Sampler(temperature, top_k, top_p, seed, repetition_penalty, presence_penalty, frequency_penalty)
        stops, ends = StopStrings(stop), self.settings.stop_tokens if stop_tokens is None else stop_tokens
        variables = {**(template_args or {}), **({} if tools is None else {"tools": tools})}
        tokens = self._checked(encode(self.tokenizer, self.settings, prompt, chat, variables))
        return self._request(tokens, sampler, stops, set(ends), max_new_tokens, logprobs)

    def _request(
        self,
        tokens: list[int],
        sampler: Sampler,
        stops: StopStrings,
        ends: Collection[int],
        most: int | None,
        logprobs: int | None,
    ) -> Request:
        return Request(tokens, sampler, Detokenizer(self.tokenizer, tokens), stops, ends, most, self.longest, logprobs)

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("The prompt is empty. Give some text to continue.")
        if len(tokens) > self.longest:
            raise InputError(f"The prompt has {len(tokens)} tokens, and {self._limit}")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocabulary:
                raise InputError(f"The prompt has the token {token}, and the model has 0 to {self._vocabulary - 1}.")
        return tokens
