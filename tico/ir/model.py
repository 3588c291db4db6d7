"""A Model: Graphs that share weights and state, each with the Python structure of its arguments and results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tico.ir.data import Data
from tico.ir.dims import Dim
from tico.ir.graph import Graph

DEFAULT_ENTRY = "forward"


@dataclass(frozen=True)
class Tree:
    """A nest of Python values with tensors at some of its leaves.

    | kind                                   | value                              | keys, children  |
    |----------------------------------------|------------------------------------|-----------------|
    | tensor                                 | its place among inputs or outputs  |                 |
    | number (a result computed as a tensor) | its place among the outputs        |                 |
    | constant                               | None, a bool, a number or a string |                 |
    | tuple, list                            |                                    | children        |
    | dict                                   | "ordered" for an OrderedDict       | both            |
    | namedtuple, record                     | the class, as `module:name`        | both            |
    """

    kind: str
    value: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()

    def leaves(self) -> Iterator[Tree]:
        if self.kind in ("tensor", "number", "constant"):
            yield self
        for child in self.children:
            yield from child.leaves()


@dataclass(frozen=True)
class Parameter:
    name: str
    tree: Tree
    keyword_only: bool = False


@dataclass
class Entry:
    """One way to call a model."""

    graph: Graph
    parameters: list[Parameter]
    result: Tree
    output_names: list[str]
    written_inputs: dict[int, int] = field(default_factory=dict)
    """For an input that the call changes, the output that holds its new value."""
    conditions: list[Dim] = field(default_factory=list)
    """Expressions in the dynamic dimensions that must not be negative: what the capture assumed beyond the ranges."""
    defaults: dict[int, int] = field(default_factory=dict)
    """For an input that a call may leave out, the number that then fills it. The other inputs give its sizes."""

    def sizing_inputs(self, place: int) -> list[tuple[int, int] | None]:
        """For each dimension of an optional input, a required input and its axis with that dimension, if any."""
        inputs = self.graph.inputs
        required = (at for at in range(len(inputs)) if at not in self.defaults)
        found = {dim: (at, axis) for at in required for axis, dim in enumerate(inputs[at].shape)}
        return [None if isinstance(dim, int) else found.get(dim) for dim in inputs[place].shape]

    def can_size(self, place: int) -> bool:
        """Whether the required inputs give every dynamic dimension of this one."""
        pairs = zip(self.graph.inputs[place].shape, self.sizing_inputs(place))
        return all(isinstance(dim, int) or found for dim, found in pairs)


@dataclass
class Model:
    entries: dict[str, Entry]
    state: dict[str, Data] = field(default_factory=dict)
    """What each state holds at first, and after a reset."""
    settings: dict[str, Any] = field(default_factory=dict)
    """JSON values that travel with the file, by topic."""
    assets: dict[str, Data] = field(default_factory=dict)
    """Named bytes that travel with the file."""
    passes: list[Any] | None = None
    """The passes that made it, for a diagnosis to run again. A file does not keep them."""

    @property
    def main(self) -> Entry:
        return next(iter(self.entries.values()))
