"""`tico.generate`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from tico.errors import InputError
from tico.generation.settings import Settings, settings_of
from tico.generation.text import Detokenizer, Prompt, encode, tokenizer_of
from tico.generation.tokens import Sampler, decode, prefill
from tico.runtime.choice import require_numbers
from tico.runtime.session import Session, loaded_model


@dataclass
class _Shared:
    """What the generations of one session share."""

    settings: Settings
    tokenizer: Any


_SHARED: WeakKeyDictionary[Session, _Shared] = WeakKeyDictionary()


def generate(
    session: Session,
    prompt: Prompt,
    *,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool | None = None,
) -> Generation:
    """Continue a prompt. Iterate over the result for the text, piece by piece as it is made.

    Args:
        session: From `tico.load`, of a file that was exported for generation.
        prompt: Text, or a list of messages with a `role` and a `content`.
        max_new_tokens: Left out, it goes on until a stop token comes or the cache is full.
        temperature: 0 takes the likeliest token. Above that it samples, among the `top_k` likeliest tokens and the
            fewest that make up `top_p` of the probability.
        seed: Makes sampling repeatable. Left out, torch's global generator is used.
        chat: Whether text goes into the chat template as a user's message. By default it does if there is a template.
    """
    if not isinstance(session, Session):
        raise InputError(f"Expected a Session, got {type(session).__name__}. Open the file with tico.load() first.")
    require_numbers(session.device, "choose tokens by")
    if max_new_tokens is not None and (not isinstance(max_new_tokens, int) or max_new_tokens < 1):
        raise InputError(f"max_new_tokens is {max_new_tokens!r}. Give a whole number, 1 or more.")
    sampler = Sampler(temperature, top_k, top_p, seed)
    loaded = loaded_model(session)
    with loaded.lock:
        if session not in _SHARED:
            _SHARED[session] = _Shared(settings_of(loaded.model), tokenizer_of(loaded.model))
        shared = _SHARED[session]
    tokens, room = encode(shared.tokenizer, shared.settings, prompt, chat), shared.settings.cache_size
    if not tokens:
        raise InputError("The prompt is empty. Give some text to continue.")
    if len(tokens) > room:
        raise InputError(
            f"The prompt has {len(tokens)} tokens, and the file's cache holds {room}. "
            "Shorten the prompt, or export again with a larger --cache-size."
        )
    return Generation(session, tokens, sampler, max_new_tokens)


class Generation:
    """Made by `tico.generate`: an iterator of text. The model runs only as pieces are asked for."""

    def __init__(self, session: Session, prompt: list[int], sampler: Sampler, most: int | None) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []
        """The new tokens so far, with the stop token if one came."""
        self.stop_reason: str | None = None
        """Once it has ended: `stop_token`, `max_new_tokens` or `cache_full`."""
        self._session, self._shared = session, _SHARED[session]
        self._left_at: int | None = None
        self._pieces = filter(None, self._run(sampler, most))

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def _run(self, sampler: Sampler, most: int | None) -> Iterator[str]:
        settings, text = self._shared.settings, Detokenizer(self._shared.tokenizer, self.prompt_tokens)
        while self.stop_reason is None:
            self.tokens.append(token := sampler(self._next_logits()))
            if token in settings.stop_tokens:
                self.stop_reason = "stop_token"
                break
            if len(self.tokens) == most:
                self.stop_reason = "max_new_tokens"
            elif len(self.prompt_tokens) + len(self.tokens) > settings.cache_size:
                self.stop_reason = "cache_full"
            yield text.add(token)
        yield text.rest()

    def _next_logits(self) -> Tensor:
        tokens, loaded = self.prompt_tokens + self.tokens, loaded_model(self._session)
        with loaded.lock:
            # Since the last step, another generation or the caller may have used the cache, or reset it.
            is_ours = self._left_at == loaded.state_changes
            logits = decode(self._session, tokens[-1], len(tokens) - 1) if is_ours else prefill(self._session, tokens)
            self._left_at = loaded.state_changes
            return logits
