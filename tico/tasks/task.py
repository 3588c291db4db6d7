"""What a task is. A Recipe makes its file from a pretrained model, and a Task answers with that file."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from tico.errors import FileFormatError, InputError
from tico.ir import Model
from tico.loading.subject import Subject
from tico.runtime.circle_model import CircleModel
from tico.runtime.session import Session, loaded_model
from tico.tasks.pretrained import Pretrained
from tico.tasks.registry import TOPIC


@dataclass
class Job:
    """One input that is ready to run. It carries its own options, so the jobs of several callers can run together."""

    inputs: Any
    options: Any = None
    tokens: int = 0
    """How many tokens the model reads; 0 for what is no text."""
    warning: str = ""
    """What the user should know, as the rest of a sentence that starts with the input's name."""


class Recipe(ABC):
    """It loads the model when it is made, and refuses one that the task cannot follow."""

    subject: Subject
    """The module that the file is compared with."""

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained

    @abstractmethod
    def convert(self, disable: Collection[str], trace_passes: bool) -> CircleModel:
        """The file, with the task's settings under TOPIC and its assets."""

    @abstractmethod
    def results(self, task: Task) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For the check after an export: a name, what `task` gives for real inputs, and what transformers gives."""


class Task(ABC):
    """A file on a device. It checks the file's settings against its graphs when it is made.

    A caller turns its keywords into `options`, has each input `prepare`d, and passes any number of jobs to `run`.
    """

    name: ClassVar[str]
    recipe: ClassVar[type[Recipe] | None] = None
    purpose: ClassVar[str]
    """It completes "With --task NAME, the file ..."."""
    takes_text = True
    """Otherwise a string names a file."""
    takes_query = False
    """Each input is compared with one more, which comes first."""
    window = 2048
    """How many inputs a pipeline prepares before it runs them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.model = loaded_model(session).model
        self.settings: dict[str, Any] = self.model.settings.get(TOPIC, {})

    @staticmethod
    @abstractmethod
    def fits(pretrained: Pretrained) -> bool:
        """Whether the model was evidently made for this task. It loads no weights."""

    @staticmethod
    def for_loading(model: Model) -> Model:
        """The model as a pipeline loads it."""
        return model

    def options(self, **given: Any) -> Any:
        """Check a call's keywords, once for all of its inputs."""
        known = inspect.signature(self._options).parameters
        if unknown := [key for key in given if key not in known]:
            raise InputError(f"The task {self.name} has no option {unknown[0]}. It has: {', '.join(known) or 'none'}.")
        return self._options(**given)

    def _options(self) -> Any:
        """A task names its options as keyword parameters here, and returns what `prepare` needs of them."""
        return None

    @abstractmethod
    def prepare(self, item: Any, options: Any) -> Job:
        """Raises InputError for an input that is at fault. It does not touch the device."""

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
        """Each job's place and its answer, in any order. The answer of a job that alone fails is a TicoError."""

    def warm_up(self) -> None:  # noqa: B027
        """Run each shape once, so that no later call compiles."""

    def items(self, *given: Any) -> tuple[list[Any], bool]:
        """The inputs in a pipeline's positional arguments, and whether that is a lone one."""
        if len(given) != 1:
            raise InputError(f"Expected one input or a list of them, got {len(given)} arguments.")
        is_lone = not is_collection(given[0])
        return list(given if is_lone else given[0]), is_lone

    def gathered(self, answers: list[Any]) -> Any:
        """What a pipeline returns for a list of inputs."""
        return answers

    @abstractmethod
    def record(self, answer: Any) -> dict[str, Any]:
        """An answer as JSON values."""

    @abstractmethod
    def lines(self, answer: Any) -> list[str]:
        """An answer for a person to read."""

    def shown(self, answers: Sequence[Any]) -> Sequence[int]:
        """The order in which a person reads the answers."""
        return range(len(answers))


def is_collection(given: Any) -> bool:
    """A list, an array, a column or a generator of inputs. A string, a mapping and an open file are not."""
    return hasattr(given, "__iter__") and not (isinstance(given, str | bytes | dict) or hasattr(given, "read"))


def require_intact(holds: object, fault: str) -> None:
    if not holds:
        raise FileFormatError(f"The file's task settings are damaged ({fault}). Export it again.")
