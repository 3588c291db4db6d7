"""What a Session needs from a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tico.ir import Graph, Model, Value
from tico.program.settings import Settings

if TYPE_CHECKING:
    import torch

Observer = Callable[[Value, "torch.Tensor"], None]
"""Sees a Graph value once it is computed, in the Graph's shape and dtype."""


@dataclass(frozen=True)
class Options(Settings):
    """The arguments of `tico.load`, already checked."""

    fallback: bool = True
    trace: bool = False
    timeout: float | None = None
    device_id: int | None = None

    @property
    def needs_fabric(self) -> bool:
        """Only tensor parallel sends anything from chip to chip."""
        return self.parallel == "tensor"


class Runner(ABC):
    """One Graph with concrete shapes, ready to run."""

    @abstractmethod
    def __call__(self, inputs: Sequence[torch.Tensor], observer: Observer | None = None) -> list[torch.Tensor]:
        """From the Graph's inputs, already checked, to its outputs, moving the backend's state on.

        The inputs are not changed, and the outputs share memory with nothing else.
        """

    def start(self, inputs: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]] | None:
        """Begin a call, and return what waits for its outputs. None if this call cannot overlap with the next."""
        return None

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """The figures of `Session.report()`."""

    @abstractmethod
    def listing(self) -> str:
        """What it runs, a line for each step."""

    def close(self) -> None:  # noqa: B027
        """Free what only this Runner holds."""


class Backend(ABC):
    """A device as one Session holds it. It owns the weights and the state that its Runners share.

    A Session never makes two calls at once.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self.model = model
        self.options = options

    @abstractmethod
    def prepare(self, graph: Graph) -> Runner:
        """`graph` has concrete shapes, and is the backend's own to rewrite."""

    def begin(self) -> None:  # noqa: B027
        """A call of a model with state starts."""

    def undo(self) -> None:  # noqa: B027
        """That call has failed, in the Runner or after it. Put the state back, where the device can."""

    @abstractmethod
    def reset(self) -> None:
        """Give every state its value from `model.state` again."""

    def after_fork(self) -> None:  # noqa: B027
        """This is now a forked child. Forget whatever needs the parent's threads."""

    def close(self) -> None:  # noqa: B027
        """Let go of the device."""
