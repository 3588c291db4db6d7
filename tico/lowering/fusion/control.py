"""Branches and loops that need no decision of the host. Each decision costs a wait, and rules out a trace."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tico.errors import InputError
from tico.ir import Builder, Graph, Node, Rewrite, Value, ops, rewrite, rewrites
from tico.ir.control import inline
from tico.ir.digits import Digits, float32_operands, is_cheap_graph
from tico.kernels import run_node
from tico.rewrites import REWRITES
from tico.rewrites.constants.folding import fold_lazily
from tico.rewrites.control import narrow_control, take_known_branch

_MOST_SELECTED_NODES = 24
_MOST_UNROLLED_NODES = 4000
_LARGEST_COUNTER = 64
_DIVISIONS = (ops.DIV, ops.FLOOR_DIV, ops.FLOOR_MOD, ops.POW)


def _may_fail(node: Node) -> bool:
    """A branch is often there to keep a bad index or divisor from being used."""
    is_integer_division = node.op in _DIVISIONS and node.output.dtype.is_integer
    makes_integer = node.op is ops.CAST and node.inputs[0].dtype.is_float and node.output.dtype.is_integer
    is_checked = node.op is ops.CHECK or node.op.indices is not None
    return node.op.nests or is_checked or is_integer_division or makes_integer


@rewrites(ops.IF)
def select_cheap_branches(g: Builder, node: Node) -> Sequence[Value] | None:
    """Compute both branches, if they are short and have no layer.

    Before: y = if(p, x, then=sin, else=cos)
    After:  y = where(p, sin(x), cos(x))
    """
    nodes = [inner for graph in node.graphs for inner in graph.nodes]
    if len(nodes) > _MOST_SELECTED_NODES or any(map(_may_fail, nodes)) or not all(map(is_cheap_graph, node.graphs)):
        return None
    predicate, *operands = node.inputs
    sides = [inline(g, node.attrs[side], operands) for side in ("then_branch", "else_branch")]
    return [g.select(g.reshape(predicate, ()), a, b) for a, b in zip(*sides)]


def _is_counter(x: Value) -> bool:
    return int(x.numel) <= _LARGEST_COUNTER


def _known_outputs(graph: Graph, operands: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The small outputs that follow from the operands that are known."""
    held = dict(zip(graph.inputs, operands))

    def known(x: Value) -> Tensor | None:
        return x.data.tensor() if x.data is not None and _is_counter(x) else held.get(x)

    for node in graph.nodes:
        given = [tensor for x in node.inputs if (tensor := known(x)) is not None]
        if len(given) == len(node.inputs) and not node.op.nests and all(map(_is_counter, node.outputs)):
            held.update(zip(node.outputs, run_node(node, given)))
    return [known(x) for x in graph.outputs]


def _steps_of(loop: Node, most: int) -> int | None:
    """How often the loop runs, if constants decide that and it is at most `most`."""
    operands = [x.data.tensor() if x.data is not None and _is_counter(x) else None for x in loop.inputs]
    try:
        for steps in range(most + 1):
            (goes_on,) = _known_outputs(loop.attrs["condition"], operands)
            if goes_on is None or not goes_on:
                return None if goes_on is None else steps
            operands[: len(loop.outputs)] = _known_outputs(loop.attrs["body"], operands)
    except InputError:  # a run reports it
        pass
    return None


def _marked_body(loop: Node) -> Graph:
    """A copy of the body that says which arithmetic needs float32. Once unrolled, nothing shows what accumulates."""
    body = loop.attrs["body"].copy()
    digits = Digits(body, exact=[body.inputs[place] for place in float32_operands(loop)], is_loop_body=True)
    for node in body.nodes:
        if not digits.needed.isdisjoint(node.outputs):
            node.source = replace(node.source, needs_float32=True)
    return body


def _unrolling() -> Rewrite:
    room = _MOST_UNROLLED_NODES

    def unroll_counted_loop(g: Builder, node: Node) -> Sequence[Value] | None:
        nonlocal room
        size = 1 + sum(1 for graph in node.graphs for _ in graph.all_nodes())
        if (steps := _steps_of(node, room // size)) is None:
            return None
        room -= steps * size
        operands, body = list(node.inputs), _marked_body(node)
        for _ in range(steps):
            operands[: len(node.outputs)] = inline(g, body, operands)
        return operands[: len(node.outputs)]

    return Rewrite("unroll_counted_loop", frozenset([ops.WHILE]), unroll_counted_loop)


def flatten_control(graph: Graph) -> None:
    """Change `graph`, which has concrete shapes, in place."""
    if any(node.op.nests for node in graph.nodes):
        rewrite(graph, [*REWRITES, select_cheap_branches, _unrolling()])
        rewrite(graph, [fold_lazily, take_known_branch, narrow_control])
