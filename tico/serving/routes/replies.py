"""Running a request's choices on the Engine's thread, and answering with them, whole or as a stream of events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from tico.generation.engine.request import Request as Choice
from tico.serving.errors import api_error
from tico.serving.routes.completion_bodies import Generating
from tico.serving.routes.completion_forms import Form
from tico.serving.served import ServedEngine

_FINISH_REASONS = {"stop_token": "stop", "stop_string": "stop", "max_new_tokens": "length", "cache_full": "length"}


class Reply:
    """The Engine only wakes it. It reads the new tokens from the choices, so nothing piles up for a slow client."""

    def __init__(
        self, http: Request, model: ServedEngine, body: Generating, choices: Sequence[Choice], form: Form
    ) -> None:
        self._model, self._body, self._choices, self._form = model, body, choices, form
        self._head = {"id": f"{form.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
        self._loop, self._news, self._is_woken = asyncio.get_running_loop(), asyncio.Event(), False
        self._start: float | None = http.state.start
        self._first_token = http.app.state.metrics.first_token.labels(model.name)
        http.state.ending.callback(self._cancel)

    async def response(self) -> Response:
        if self._model.worker.is_closed and (failure := self._model.failure):
            raise api_error(failure)
        for choice in self._choices:
            choice.deliver = self._deliver
        self._model.worker.submit(*self._choices)
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
            return StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
        while True:
            await self._woken()
            if sum(map(self._has_ended, self._choices)) == len(self._choices):
                return await self._model.prepared(self._whole) if self._form.has_logprobs else self._whole()

    def _deliver(self, piece: str | None) -> None:
        """On the Engine's thread."""
        if self._start is not None and piece is not None:
            self._first_token.observe(time.monotonic() - self._start)
            self._start = None
        if (self._body.stream or piece is None) and not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    async def _woken(self) -> None:
        await self._news.wait()
        self._news.clear()
        self._is_woken = False

    def _cancel(self) -> None:
        for choice in self._choices:
            choice.is_cancelled = True
            choice.deliver = lambda piece: None  # or the cycle would keep it all until the collector runs

    def _has_ended(self, choice: Choice) -> bool:
        """Raises its error. After True, it changes no more."""
        has_ended = choice.has_ended
        if has_ended and (choice.error or choice.stop_reason not in _FINISH_REASONS):
            raise api_error(choice.error or self._model.failure or RuntimeError("The request was cancelled."))
        return has_ended

    def _whole(self) -> Response:
        parts = [
            self._part(index, 0, len(choice.pieces), _FINISH_REASONS[str(choice.stop_reason)])
            for index, choice in enumerate(self._choices)
        ]
        return JSONResponse({**self._head, "object": self._form.whole, "choices": parts, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        sent = dict.fromkeys(range(len(self._choices)), 0)
        openings = [(index, opening) for index in sent if (opening := self._form.opening(index))]
        yield "".join(self._event([_choice(index, opening)]) for index, opening in openings)
        try:
            while sent:
                await self._woken()
                if events := "".join(self._event([part]) for part in self._new_parts(sent)):
                    yield events
            if self._body.stream_options.include_usage:
                yield self._event([], self._usage())
        except Exception as error:  # the status has been sent
            yield f"data: {json.dumps(api_error(error).body())}\n\n"
        yield "data: [DONE]\n\n"

    def _new_parts(self, sent: dict[int, int]) -> Iterator[dict[str, Any]]:
        """One for each token. `sent` counts the tokens of the choices that have not ended."""
        for index, start in list(sent.items()):
            choice = self._choices[index]
            has_ended = self._has_ended(choice)
            sent[index] = end = len(choice.pieces)
            for place in range(start, end):
                if choice.pieces[place] or self._form.has_logprobs:
                    yield self._part(index, place, place + 1)
            if has_ended:
                del sent[index]
                yield _choice(index, self._form.text(index, "", False), _FINISH_REASONS[str(choice.stop_reason)])

    def _part(self, index: int, start: int, end: int, reason: str | None = None) -> dict[str, Any]:
        choice, form = self._choices[index], self._form
        part = _choice(index, form.text(index, "".join(choice.pieces[start:end]), not self._body.stream), reason)
        if form.has_logprobs:
            shown = len(choice.answer) - 1 if choice.stop_reason == "stop_token" else end  # it is no part of the text
            part["logprobs"] = form.logprobs(index, choice.logprobs[start : min(end, shown)])
        return part

    def _event(self, parts: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        more = {"usage": usage} if self._body.stream_options.include_usage else {}
        return f"data: {json.dumps({**self._head, 'object': self._form.chunk, 'choices': parts, **more})}\n\n"

    def _usage(self) -> dict[str, int]:
        read = sum(len(choice.prompt) for choice in self._choices[:: self._body.n])
        made = sum(len(choice.answer) for choice in self._choices)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _choice(index: int, content: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}
