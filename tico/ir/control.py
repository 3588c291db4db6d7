"""Making the nodes of branches and loops, and taking them apart."""

from collections.abc import Callable, Sequence

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.graph import Graph, Node, Value

Build = Callable[..., Sequence[Value]]
"""From a Builder and a Value for each operand, to the outputs. It reads no other Value from outside."""


def is_known(x: Value) -> bool:
    """Whether a nested Graph can have `x` for itself, as it can a constant or sizes."""
    return x.data is not None or x.made_by(ops.DIMS) is not None


def known_copy(g: Builder, x: Value) -> Value:
    if x.data is not None:
        return Value.constant(x.data, x.name)
    assert x.node is not None
    return g.clone_with(x.node)


def _nested(g: Builder, operands: Sequence[Value], build: Build, carried: int = 0) -> Graph:
    inner, inputs, given = Builder(g.source), list[Value](), []
    for place, x in enumerate(operands):
        if place < carried or not is_known(x):
            inputs.append(Value(*x.type, name=f"arg{len(inputs)}"))
            given.append(inputs[-1])
        else:
            given.append(known_copy(inner, x))
    outputs = build(inner, *given)
    return Graph(inputs, inner.nodes, outputs)


def branch(g: Builder, predicate: Value, operands: Sequence[Value], then: Build, otherwise: Build) -> Sequence[Value]:
    """An IF. Constant operands become constants of the branches."""
    graphs = {"then_branch": _nested(g, operands, then), "else_branch": _nested(g, operands, otherwise)}
    return g.node(ops.IF, predicate, *(x for x in operands if not is_known(x)), **graphs).outputs


def loop(
    g: Builder, carried: Sequence[Value], shared: Sequence[Value], condition: Build, body: Build
) -> Sequence[Value]:
    """A WHILE. Both functions get the carried values and then the shared ones, such as weights.

    total, _ = loop(g, [x, zero], [count], lambda g, x, i, n: [g.less(i, n)], lambda g, x, i, n: [g.add(x, x), ...])
    """
    operands, count = [*carried, *shared], len(carried)
    graphs = {"condition": _nested(g, operands, condition, count), "body": _nested(g, operands, body, count)}
    return g.node(ops.WHILE, *carried, *(x for x in shared if not is_known(x)), **graphs).outputs


def inline(g: Builder, graph: Graph, operands: Sequence[Value]) -> list[Value]:
    """Append the nodes of a nested Graph, and return what stands for its outputs."""
    made = dict(zip(graph.inputs, operands, strict=True))

    def copy_of(x: Value) -> Value:
        if x not in made:
            made[x] = known_copy(g, x)
        return made[x]

    for node in graph.nodes:
        attrs = {name: item.copy() if isinstance(item, Graph) else item for name, item in node.attrs.items()}
        g.nodes.append(Node(node.op, [copy_of(x) for x in node.inputs], attrs, node.source))
        made.update(zip(node.outputs, g.nodes[-1].outputs))
    return [copy_of(x) for x in graph.outputs]


def passed_on(node: Node) -> Sequence[Value]:
    """The operands that the node's Graphs take."""
    return node.inputs[node.op is ops.IF :]


def has_loop(graph: Graph) -> bool:
    return any(node.op is ops.WHILE for node in graph.all_nodes())
