"""`tico.pipeline`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tico.errors import InputError, TicoError, TicoWarning
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.load import load
from tico.runtime.session import loaded_model
from tico.support.files import PathLike
from tico.support.terminal import Heartbeat
from tico.tasks.registry import task_class_of
from tico.tasks.task import Task

_MOST_NAMED = 5
"""More inputs than this with the same warning or with errors are counted."""


def pipeline(
    path_or_model: PathLike | CircleModel, device: str = "auto", *, warm_up: bool | None = None, **options: Any
) -> Pipeline:
    """Open a file that was exported with a task. Use the pipeline in a `with` block, or close it.

    Args:
        device, options: As in `tico.load`.
        warm_up: Prepare the buckets of lengths and batches now, and not each on its first use. By default this is
            done on a card and on the mock.
    """
    model = open_model(path_or_model)
    kind = task_class_of(model)
    session = load(CircleModel(kind.for_loading(model)), device, **options)
    try:
        task = kind(session)
        compiles = loaded_model(session).capabilities.is_card or session.device == "mock"
        if compiles if warm_up is None else warm_up:
            task.warm_up()
    except BaseException:
        session.close()
        raise
    return Pipeline(task)


class _SomeFailed(InputError):
    answers: list[Any]


class Pipeline:
    """Made by `tico.pipeline`. Calls from several threads take turns on the device."""

    def __init__(self, task: Task) -> None:
        self.task = task.name
        """The name that the file was exported with."""
        self.device = task.session.device
        self._task = task

    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        """Answer one input, or a list of them. docs/tasks.md has each task's inputs, options and answers.

        If some inputs are at fault, the others still run. The InputError names the former, and its `answers` has
        an answer or an error for each input.
        """
        items, is_lone = self._task.items(*inputs)
        answers = answer_all(self._task, items, options, lambda place: self._name(items[place], place, is_lone))
        if errors := [str(answer) for answer in answers if isinstance(answer, TicoError)]:
            if is_lone:
                raise answers[0]
            lines = [f"{len(errors)} of {len(items)} inputs failed. This error's `answers` has those of the others."]
            failure = _SomeFailed("\n  ".join(lines + errors[:_MOST_NAMED]))
            failure.answers = answers
            raise failure
        return answers[0] if is_lone else self._task.gathered(answers)

    def report(self) -> dict[str, Any]:
        """As `Session.report`, for the bucket that ran last."""
        return self._task.session.report()

    def close(self) -> None:
        """Let go of the device. Closing twice is harmless."""
        self._task.session.close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tico.Pipeline for {self.task} on {self.device}>"

    def _name(self, item: Any, place: int, is_lone: bool) -> str:
        if isinstance(item, os.PathLike) or (isinstance(item, str) and not self._task.takes_text):
            return os.fspath(item)
        return "The input" if is_lone else f"Input {place}"


def task_of(opened: Pipeline) -> Task:
    """What lies behind a user's Pipeline, for the parts of tt-export that build on it."""
    return opened._task


def _named(error: TicoError, name: str) -> TicoError:
    if name not in str(error):
        error.args = (f"{name}: {error}",)
    return error


def answer_all(task: Task, items: Sequence[Any], keywords: dict[str, Any], name: Callable[[int], str]) -> list[Any]:
    """For each input its answer, or the TicoError that it alone causes. `name` gives what messages call an input."""
    options, heartbeat = task.options(**keywords), Heartbeat("Answered")
    answers: dict[int, Any] = {}
    warned: dict[str, list[int]] = {}
    for start in range(0, len(items), task.window):
        places, jobs = [], []
        for place in range(start, min(start + task.window, len(items))):
            try:
                job = task.prepare(items[place], options)
            except InputError as error:
                answers[place] = _named(error, name(place))
                continue
            places.append(place)
            jobs.append(job)
            if job.warning:
                warned.setdefault(job.warning, []).append(place)
        heartbeat.beat(f"{len(answers)} of {len(items)}")
        for at, answer in task.run(jobs):
            answers[places[at]] = _named(answer, name(places[at])) if isinstance(answer, TicoError) else answer
            heartbeat.beat(f"{len(answers)} of {len(items)}")
    for warning, places in warned.items():
        names = [name(place) for place in places[:_MOST_NAMED]]
        if len(places) > _MOST_NAMED:
            names = [f"Each of {len(places)} inputs ({', '.join(names)}, ...)"]
        for one in names:
            warnings.warn(f"{one} {warning}", TicoWarning, stacklevel=3)
    return [answers[place] for place in range(len(items))]
