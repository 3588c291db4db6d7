"""`tico.generate`, and the Generation that it and an Engine give."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, cast

from tico.errors import InputError
from tico.generation.engine.opening import requests_for
from tico.generation.engine.request import Request, Requests
from tico.generation.engine.runner import runner_for
from tico.generation.engine.scheduler import Scheduler
from tico.generation.sampling import Logprobs
from tico.generation.text import Prompt
from tico.runtime.choice import require_numbers
from tico.runtime.loaded import LoadedModel
from tico.runtime.session import Session, loaded_model

_SHARED: weakref.WeakKeyDictionary[LoadedModel, tuple[Requests, Scheduler]] = weakref.WeakKeyDictionary()
"""What the generations of one session share."""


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
    stop: str | Sequence[str] = (),
    stop_tokens: Sequence[int] | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    logprobs: int | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> Generation:
    """Continue a prompt. Iterate over the result for the text. The model runs only as pieces are asked for.

    Args:
        session: From `tico.load`, of a file that was exported for generation.
        prompt: Text, a list of messages with a `role` and a `content`, or a list of token ids.
        max_new_tokens: Left out, it goes on until a stop token comes or the cache is full.
        temperature: 0 takes the likeliest token. Above that it samples, among the `top_k` likeliest tokens and the
            fewest that make up `top_p` of the probability.
        seed: Makes sampling repeatable. Left out, torch's global generator is used.
        chat: Whether text goes into the chat template as a user's message. By default it does if there is a template.
        stop: Strings at which the text ends, without them.
        stop_tokens: In place of the model's own. With an empty list, no token ends the text.
        repetition_penalty: Divides the logits of tokens in the prompt or the answer, as in transformers.
        presence_penalty, frequency_penalty: Subtracted from the logit of a token in the answer: once, and each time.
        logprobs: Keep each token's log-probability, and those of so many of the likeliest.
        tools, template_args: For the chat template: the schemas of tools, and other variables by name.
    """
    options = {name: item for name, item in locals().items() if name != "session"}
    if not isinstance(session, Session):
        raise InputError(f"Expected a Session, got {type(session).__name__}. Open the file with tico.load() first.")
    require_numbers(session.device, "choose tokens by")
    loaded = loaded_model(session)
    with loaded.lock:
        if loaded not in _SHARED:
            requests = requests_for(loaded.model)
            runner = runner_for(cast(LoadedModel, weakref.proxy(loaded)), requests.longest, 1)
            _SHARED[loaded] = requests, Scheduler(runner, runner.pages, requests.settings.switch)
        requests, scheduler = _SHARED[loaded]
    request = requests.new(**options)
    with loaded.lock:
        scheduler.add(request)
    return Generation(request, session, partial(_step, loaded, scheduler, request))


def _step(loaded: LoadedModel, scheduler: Scheduler, request: Request) -> None:
    with loaded.lock:
        scheduler.step(request)


class Generation:
    """One answer: an iterator of its text, piece by piece as it is made. Dropping it cancels it."""

    def __init__(self, request: Request, owner: object, step: Callable[[], None] | None = None) -> None:
        """`step` moves the request on, where no other thread does. `owner` is kept open."""
        self.prompt_tokens = request.prompt
        self.tokens = request.answer
        """The new tokens so far, with the stop token if one came."""
        self.logprobs: list[Logprobs] = request.logprobs
        """If they were asked for, each token's `token`, `logprob` and `top`, a dict of the likeliest tokens."""
        self._request, self._owner, self._step = request, owner, step
        self._pieces: SimpleQueue[str | None] = SimpleQueue()
        self._is_over = False
        request.deliver = self._pieces.put

    @property
    def text(self) -> str:
        """The answer so far."""
        return "".join(self._request.pieces)

    @property
    def stop_reason(self) -> str | None:
        """Once it has ended: `stop_token`, `stop_string`, `max_new_tokens`, `cache_full`, `cancelled` or `error`."""
        return self._request.stop_reason

    def cancel(self) -> None:
        """End it at the next step, which frees its pages. Any thread may call this."""
        self._request.is_cancelled = True

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> str:
        while not self._is_over:
            while self._step and self._pieces.empty():
                self._step()
            if piece := self._pieces.get():
                return piece
            if piece is None:
                self._is_over, self._owner, self._step = True, None, None
                if self._request.error is not None:
                    raise self._request.error
        raise StopIteration

    def __del__(self) -> None:
        self.cancel()

    def __repr__(self) -> str:
        return f"<tico.Generation {self.text!r:.80}, {self.stop_reason or 'not ended'}>"
