"""The table of decompositions, and decomposing a node down to builtins."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

from tico.ir.builder import Builder
from tico.ir.graph import Graph, GraphError, Node, Op, Value
from tico.ir.rewrite import Replacement, Rewrite, rewrite
from tico.support.arguments import as_tuple

Decomposition = TypeVar("Decomposition", bound=Callable[..., Replacement])

Table = dict[Op, list[Callable[..., Replacement]]]

_DECOMPOSITIONS: Table = {}
_IN_FILES: Table = {}
"""What the writer uses: all decompositions, including those for other runtimes, which lowering must not use."""


def decomposition_of(*decomposed: Op, only_in_files: bool = False) -> Callable[[Decomposition], Decomposition]:
    """Register a decomposition. Of several for one operator, the first that applies is used."""

    def register(function: Decomposition) -> Decomposition:
        for op in decomposed:
            for table in (_IN_FILES,) if only_in_files else (_IN_FILES, _DECOMPOSITIONS):
                table.setdefault(op, []).append(function)
        return function

    return register


class DecompositionBuilder(Builder):
    """Lets a decomposition that serves several operators know which one it decomposes."""

    decomposed: Node


def decompose(g: Builder, node: Node, table: Table = _DECOMPOSITIONS) -> Sequence[Value] | None:
    """Decompose a node by one step. The new operators may have decompositions of their own."""
    inner = DecompositionBuilder(g.source)
    inner.nodes, inner.decomposed = g.nodes, node
    for decomposition in table.get(node.op, ()):
        if (result := decomposition(inner, *node.inputs, **node.attrs)) is not None:
            return as_tuple(result)
    if node.op.composite:
        raise GraphError(f"{node.op} has no decomposition")
    return None


class Decomposer:
    """Decomposes nodes down to builtins, once for all nodes that are alike."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Graph | None] = {}

    def __call__(self, node: Node) -> Graph | None:
        """A graph from the node's operands to its results, or None where it is a builtin as it stands."""
        if node.op not in _IN_FILES and not node.op.composite:
            return None
        key = (node.op, tuple(value.type for value in node.inputs), repr(node.attrs))
        if key not in self._known:
            operands = [Value(*value.type) for value in node.inputs]
            alone = Node(node.op, operands, node.attrs, node.source)
            graph = Graph(operands, [alone], alone.outputs)
            rewrite(graph, [Rewrite("decompose", None, partial(decompose, table=_IN_FILES))])
            self._known[key] = None if alone.live else graph
        return self._known[key]
