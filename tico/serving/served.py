"""The models behind the routes: an Engine for a language model, and a queue of batches for any other task."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tico.errors import DeviceError
from tico.generation.engine.engine import Engine, parts_of
from tico.serving.errors import ApiError
from tico.tasks.pipeline import Pipeline, task_of
from tico.tasks.task import Job

T = TypeVar("T")

_PREPARING_THREADS = 2
_JOBS_AT_ONCE = 64
"""A new request waits for no more than these, however many another has queued."""


class Served(ABC):
    """Only the event loop's thread uses it, but for `close`."""

    def __init__(self, name: str, task: str, device: str, most_requests: int) -> None:
        self.name, self.task, self.device, self.created = name, task, device, int(time.time())
        self.open_requests, self._most_requests = 0, most_requests
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "tico-prepare")

    def admit(self, ending: ExitStack) -> None:
        """Give a request a place until it ends."""
        if self.open_requests >= self._most_requests:
            why = f"{self.name} has {self.open_requests} requests running or waiting, which is its --max-requests."
            raise ApiError(429, f"{why} Try again shortly.", code="rate_limit_exceeded")
        self.open_requests += 1
        ending.callback(self._leave)

    async def prepared(self, work: Callable[[], T]) -> T:
        """Templates, tokenizers and decoders of images run beside the event loop."""
        return await asyncio.wrap_future(self._preparing.submit(work))

    @property
    @abstractmethod
    def failure(self) -> BaseException | None:
        """What the device raised in its last call."""

    @abstractmethod
    def stats(self) -> dict[str, int]: ...

    def close(self) -> None:
        self._preparing.shutdown(cancel_futures=True)

    def _leave(self) -> None:
        self.open_requests -= 1


class ServedEngine(Served):
    def __init__(self, name: str, engine: Engine, most_requests: int) -> None:
        super().__init__(name, "generate", engine.device, most_requests)
        self.requests, self.worker = parts_of(engine)
        self._engine = engine

    @property
    def failure(self) -> BaseException | None:
        if self.worker.is_closed:
            return DeviceError("The model's engine has stopped. Start the server again.")
        return self.worker.scheduler.failure

    def stats(self) -> dict[str, int]:
        return self._engine.stats()

    def close(self) -> None:
        super().close()
        self._engine.close()


@dataclass
class _Call:
    jobs: Sequence[Job]
    places: deque[int]
    """Of the jobs that have yet to run. Those of like length are neighbours, so that batches need little padding."""
    done: asyncio.Future[list[Any]]
    answers: dict[int, Any] = field(default_factory=dict)


class ServedTask(Served):
    """Whatever arrives while the device is busy runs together next. No request waits for others to come."""

    def __init__(self, name: str, pipeline: Pipeline, most_requests: int) -> None:
        super().__init__(name, pipeline.task, pipeline.device, most_requests)
        self.work, self._pipeline = task_of(pipeline), pipeline
        self.decoded = asyncio.Semaphore(2 * self.work.window)
        """Held from decoding a recording to its answer. The others wait as files, which are far smaller."""
        self._calls: list[_Call] = []
        self._rounds: asyncio.Task[None] | None = None
        self._device = ThreadPoolExecutor(1, "tico-task")
        self._failure: Exception | None = None
        self._counts = dict.fromkeys(("inputs", "batches", "prompt_tokens"), 0)

    async def answers(self, jobs: Sequence[Job]) -> list[Any]:
        """The answer of a job that alone fails is a TicoError. Cancelling this drops the jobs that have not run."""
        places = deque(sorted(range(len(jobs)), key=lambda place: jobs[place].tokens))
        self._calls.append(call := _Call(jobs, places, asyncio.get_running_loop().create_future()))
        if self._rounds is None or self._rounds.done():
            self._rounds = asyncio.create_task(self._run_rounds())
        return await call.done

    @property
    def failure(self) -> BaseException | None:
        return self._failure

    def stats(self) -> dict[str, int]:
        return {"waiting": sum(len(call.places) for call in self._calls if not call.done.done()), **self._counts}

    def close(self) -> None:
        super().close()
        self._device.shutdown(cancel_futures=True)
        self._pipeline.close()

    async def _run_rounds(self) -> None:
        while taken := self._next_round():
            jobs, calls = [call.jobs[place] for call, place in taken], [call for call, _ in taken]
            try:
                answers = await asyncio.wrap_future(self._device.submit(self._run, jobs))
            except Exception as error:
                self._failure = error
                for call in calls:
                    if not call.done.done():
                        call.done.set_exception(error)
                continue
            self._failure = None
            for at, (call, place) in enumerate(taken):
                call.answers[place] = answers[at]
                if len(call.answers) == len(call.jobs) and not call.done.done():
                    call.done.set_result([call.answers[place] for place in range(len(call.jobs))])

    def _next_round(self) -> list[tuple[_Call, int]]:
        """The calls give a job each, in turn."""
        self._calls = [call for call in self._calls if not call.done.done()]
        turns, most = deque(self._calls), min(_JOBS_AT_ONCE, self.work.window)
        taken: list[tuple[_Call, int]] = []
        while turns and len(taken) < most:
            call = turns.popleft()
            taken.append((call, call.places.popleft()))
            if call.places:
                turns.append(call)
        self._calls = list(turns)
        return taken

    def _run(self, jobs: Sequence[Job]) -> dict[int, Any]:
        answers = dict(self.work.run(jobs))
        self._counts["batches"] += 1
        self._counts["inputs"] += len(jobs)
        self._counts["prompt_tokens"] += sum(job.tokens for job in jobs)
        return answers
