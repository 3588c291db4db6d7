"""The verifier of Graphs."""

from collections import Counter

from tico.ir.graph import Graph, GraphError
from tico.ir.ops.declare import same_shape


def check_graph(graph: Graph) -> None:
    """Raise GraphError unless every value is made before it is read, and has the type that its operator gives."""
    known = {*graph.inputs, *graph.state_before.values()}
    for node in (*graph.nodes, graph.end):
        for value, count in Counter(node.inputs).items():
            if value.data is None and value not in known:
                raise GraphError(f"{node.op} at {node.source} reads {value} before anything makes it")
            if value.uses.get(node) != count:
                raise GraphError(f"{value} has lost count of its use by {node.op} at {node.source}")
        for value, inferred in zip(node.outputs, node.infer(), strict=True):
            if value.dtype is not inferred.dtype or not same_shape(value.shape, inferred.shape):
                raise GraphError(f"{node.op} at {node.source} gives {inferred}, not {value.type}")
        for nested in node.graphs:
            check_graph(nested)
        known.update(node.outputs)
    for name, after in graph.state_after.items():
        before = graph.state_before[name]
        if before.dtype is not after.dtype or not same_shape(before.shape, after.shape):
            raise GraphError(f"the state {name} changes from {before.type} to {after.type}")
