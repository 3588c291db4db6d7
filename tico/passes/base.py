"""What a pass is, and the registry of those that every export runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar

from torch.export import ExportedProgram


@dataclass(frozen=True)
class PassResult:
    modified: bool


class PassBase(ABC):
    """Changes an ExportedProgram in place. It is called again until no pass reports a change."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def call(self, exported_program: ExportedProgram) -> PassResult: ...


Pass = TypeVar("Pass", bound=type[PassBase])


class Registry(dict[str, type[PassBase]]):
    """Pass classes by name, in the order in which they run."""

    def register(self, cls: Pass) -> Pass:
        """A class decorator: run this pass in every export from now on."""
        self[cls.__name__] = cls
        return cls


registry = Registry()
