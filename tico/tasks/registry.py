"""The tasks by name. It imports none of them, so the command line can list them without torch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from tico.errors import FileFormatError, InputError

if TYPE_CHECKING:
    from tico.ir import Model
    from tico.tasks.task import Task

TOPIC = "task"
"""The key in a file's settings."""

TASKS = {
    "embed": "tico.tasks.kinds.embed.Embed",
    "rerank": "tico.tasks.kinds.rerank.Rerank",
    "classify": "tico.tasks.kinds.classify.Classify",
    "transcribe": "tico.tasks.kinds.transcribe.Transcribe",
    "generate": "tico.tasks.kinds.generate.Generate",
}
"""A plain export mentions the first that fits its model."""


def task_class(name: str) -> type[Task]:
    module, _, kind = TASKS[name].rpartition(".")
    return getattr(import_module(module), kind)


def task_name(model: Model) -> str | None:
    """The task that a file was exported for, if any."""
    if TOPIC in model.settings:
        return model.settings[TOPIC]["name"]
    return "generate" if "generation" in model.settings else None


def task_class_of(model: Model) -> type[Task]:
    if (name := task_name(model)) is None:
        raise InputError(
            f"This file was exported without a task, so it takes only arrays. Export it with --task {'|'.join(TASKS)}, "
            "or use `tt-export run` or tico.load()."
        )
    if name not in TASKS:
        raise FileFormatError(f"The file is for the task {name!r:.60}, which this release lacks. Upgrade tt-export.")
    return task_class(name)
