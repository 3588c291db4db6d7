"""The table of spellings, and spelling a node out in full."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

from tico.arguments import as_tuple
from tico.ir.builder import Builder
from tico.ir.graph import Graph, GraphError, Node, Op, Value
from tico.ir.rewrite import Replacement, Rewrite, rewrite

Spelling = TypeVar("Spelling", bound=Callable[..., Replacement])

Table = dict[Op, list[Callable[..., Replacement]]]

_SPELLINGS: Table = {}
_IN_FILES: Table = {}
"""Those and the ones that only serve other runtimes, which lowering must not use."""


def spells(*spelled: Op, only_in_files: bool = False) -> Callable[[Spelling], Spelling]:
    """Register a spelling. Of several for one operator, the first that applies is used."""

    def register(function: Spelling) -> Spelling:
        for op in spelled:
            for table in (_IN_FILES,) if only_in_files else (_IN_FILES, _SPELLINGS):
                table.setdefault(op, []).append(function)
        return function

    return register


class SpellingBuilder(Builder):
    """Lets a spelling that serves several operators know which one it spells."""

    spelled: Node


def spell(g: Builder, node: Node, table: Table = _SPELLINGS) -> Sequence[Value] | None:
    """One step: the node's results from other operators, which may have spellings of their own."""
    inner = SpellingBuilder(g.source)
    inner.nodes, inner.spelled = g.nodes, node
    for spelling in table.get(node.op, ()):
        if (result := spelling(inner, *node.inputs, **node.attrs)) is not None:
            return as_tuple(result)
    if node.op.composite:
        raise GraphError(f"{node.op} has no spelling")
    return None


class Speller:
    """Spells nodes out down to builtins, once for all nodes that are alike."""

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
            rewrite(graph, [Rewrite("spell", None, partial(spell, table=_IN_FILES))])
            self._known[key] = None if alone.live else graph
        return self._known[key]
