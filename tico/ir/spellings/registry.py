"""The table of spellings, and spelling a node out in full."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from tico.ir.builder import Builder
from tico.ir.graph import Graph, GraphError, Node, Op, Value
from tico.ir.rewrite import Replacement, Rewrite, rewrite

Spelling = TypeVar("Spelling", bound=Callable[..., Replacement])

_SPELLINGS: dict[Op, list[Callable[..., Replacement]]] = {}


def spells(*spelled: Op) -> Callable[[Spelling], Spelling]:
    """Register a spelling. Of several for one operator, the first that applies is used."""

    def register(function: Spelling) -> Spelling:
        for op in spelled:
            _SPELLINGS.setdefault(op, []).append(function)
        return function

    return register


class SpellingBuilder(Builder):
    """Lets a spelling that serves several operators know which one it spells."""

    spelled: Node


def spell(g: Builder, node: Node) -> Sequence[Value] | None:
    """One step: the node's results from other operators, which may have spellings of their own."""
    inner = SpellingBuilder(g.source)
    inner.nodes, inner.spelled = g.nodes, node
    for spelling in _SPELLINGS.get(node.op, ()):
        if (result := spelling(inner, *node.inputs, **node.attrs)) is not None:
            return [result] if isinstance(result, Value) else result
    if node.op.composite:
        raise GraphError(f"{node.op} has no spelling")
    return None


class Speller:
    """Spells nodes out down to builtins, once for all nodes that are alike."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Graph | None] = {}

    def __call__(self, node: Node) -> Graph | None:
        """A graph from the node's operands to its results, or None where it is a builtin as it stands."""
        if node.op not in _SPELLINGS and not node.op.composite:
            return None
        key = (node.op, tuple(value.type for value in node.inputs), repr(node.attrs))
        if key not in self._known:
            operands = [Value(*value.type) for value in node.inputs]
            alone = Node(node.op, operands, node.attrs, node.source)
            graph = Graph(operands, [alone], alone.outputs)
            rewrite(graph, [Rewrite("spell", None, spell)])
            self._known[key] = None if alone.live else graph
        return self._known[key]
