"""The driver that applies local rewrites to a Graph until none matches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tico.ir import ops
from tico.ir.builder import Builder, inverse
from tico.ir.graph import Graph, GraphError, Node, Op, Origin, Source, Value, replace_uses
from tico.ir.ops.declare import same_shape
from tico.support.arguments import as_tuple

Replacement = Value | Sequence[Value] | None
_MOST_SWEEPS = 20
_MOST_REWRITES_A_NODE = 200


class Rewriter(Builder):
    """The Builder that a rewrite gets."""

    def __init__(self, source: Source, memo: dict[Any, Any]) -> None:
        super().__init__(source)
        self.memo = memo
        """Scratch space for rewrites. It lasts for one sweep, so it only has entries for earlier nodes."""


@dataclass(frozen=True)
class Rewrite:
    """Looks at a node and its producers, and returns what replaces the node's results, or None."""

    name: str
    ops: frozenset[Op] | None
    apply: Callable[[Rewriter, Node], Replacement]


gate: ContextVar[Callable[[Rewrite, Node], bool]] = ContextVar("gate", default=lambda rule, node: True)
"""Each replacement is made only if this returns true. Verification uses it to bisect for a wrong rewrite."""


def rewrites(*matched: Op) -> Callable[[Callable[[Any, Node], Replacement]], Rewrite]:
    """Make a function a Rewrite of the given operators, or of all."""
    return lambda function: Rewrite(function.__name__, frozenset(matched) or None, function)


def set_origin(value: Value, origin: Origin | None) -> None:
    """Record which PyTorch tensor `value` holds, and pass that up through the reshapes and transposes that made it."""
    while origin is not None and value.origin is None and value.node is not None:
        value.origin = origin
        if value.node.op is ops.RESHAPE:
            origin = origin._replace(reshaped=True)
        elif value.node.op is ops.TRANSPOSE and not origin.reshaped:
            outer = origin.perm or tuple(range(value.rank))
            origin = origin._replace(perm=tuple(outer[axis] for axis in inverse(value.node.attrs["perm"])))
        else:
            return
        value = value.node.inputs[0]


def replace(node: Node, results: Sequence[Value]) -> None:
    """Give the readers of `node` other values, and remove it."""
    for old, new in zip(node.outputs, results, strict=True):
        if old.dtype is not new.dtype or not same_shape(old.shape, new.shape):
            raise GraphError(f"{node.op} at {node.source} gives {old.type}, and its replacement {new.type}")
        set_origin(new, old.origin)
        replace_uses(old, new)
    node.remove()


def _try(rule: Rewrite, node: Node, g: Rewriter) -> list[Node] | None:
    g.source, g.nodes = node.source, []
    try:
        result = rule.apply(g, node)
        if result is not None and not gate.get()(rule, node):
            result = None
        if result is not None:
            replace(node, as_tuple(result))
    except GraphError as error:
        raise GraphError(f"The rewrite {rule.name} went wrong: {error}") from error
    for made in reversed(g.nodes):
        if made.live and made.unused:
            made.remove()
    return None if result is None else g.nodes


def _sweep(graph: Graph, rules: Sequence[Rewrite]) -> list[str]:
    """Visit every node in order, new ones too. Returns the names of the rewrites that matched."""
    by_op: dict[Op, list[Rewrite]] = {}
    g = Rewriter(Source(), {})
    matched: list[str] = []
    pending, kept = deque(graph.nodes), []
    while pending:
        node = pending.popleft()
        if not node.live:
            continue
        if node.op not in by_op:
            by_op[node.op] = [rule for rule in rules if rule.ops is None or node.op in rule.ops]
        for rule in by_op[node.op]:
            if (made := _try(rule, node, g)) is not None:
                pending.extendleft(reversed(made))
                matched.append(rule.name)
                break
        else:
            kept.append(node)
        if len(matched) > _MOST_REWRITES_A_NODE * (len(graph.nodes) + 10):
            raise GraphError(f"These rewrites undo each other: {', '.join(sorted(set(matched[-50:])))}")
    graph.nodes = [node for node in kept if node.live]
    return matched


def rewrite(graph: Graph, rules: Iterable[Rewrite]) -> None:
    """Change `graph` in place. For each node, the first rule that matches wins."""
    ordered = list(rules)
    for _ in range(_MOST_SWEEPS):
        if not _sweep(graph, ordered):
            return
