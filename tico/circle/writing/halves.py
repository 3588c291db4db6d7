"""LiteRT has no bfloat16 arithmetic and little in float16, so a file for it computes in float32."""

from tico.ir import Builder, DType, Graph, Node, Value, ops
from tico.ir.data import SMALL_BYTES


def _wide(dtype: DType) -> DType:
    return DType.FLOAT32 if dtype.is_half else dtype


def half_edges(graph: Graph) -> dict[str, list[tuple[int, str]]]:
    """The places and dtypes of the inputs and outputs that `widened` changes, for the reader to cast them back."""
    sides = {"inputs": [*graph.inputs, *graph.state_before.values()], "outputs": list(graph.end.inputs)}
    return {
        side: [(place, value.dtype.value) for place, value in enumerate(values) if value.dtype.is_half]
        for side, values in sides.items()
    }


class _Widener:
    def __init__(self) -> None:
        self.g = Builder()
        self.values: dict[Value, Value] = {}

    def value(self, old: Value) -> Value:
        if old not in self.values:
            if old.data is None:
                self.values[old] = Value(old.shape, _wide(old.dtype), name=old.name)
            elif old.dtype.is_half and old.data.nbytes <= SMALL_BYTES:
                self.values[old] = self.g.constant(old.data.array(), DType.FLOAT32)
            else:
                self.values[old] = self.g.widen(Value.constant(old.data, old.name))
        return self.values[old]

    def results(self, node: Node) -> tuple[Value, ...]:
        if node.op is ops.CAST:  # a cast to a half float still has to round
            return (self.g.widen(self.g.cast(self.value(node.inputs[0]), node.output.dtype)),)
        if node.op is ops.GATHER and (table := node.inputs[0]).data:  # only the rows that are read are widened
            rows = self.g.clone_with(node, Value.constant(table.data, table.name), self.value(node.inputs[1]))
            return (self.g.widen(rows),)
        attrs = {name: widened(graph) for name, graph in node.attrs.items()} if node.op.nests else node.attrs
        return self.g.node(node.op, *map(self.value, node.inputs), **attrs).outputs


def widened(graph: Graph) -> Graph:
    """A copy with float32 for every half float, inputs, outputs and state too. Weights stay half, behind a CAST."""
    widener = _Widener()
    for node in graph.nodes:
        widener.g.source = node.source
        for old, new in zip(node.outputs, widener.results(node)):
            widener.values[old], new.origin = new, new.origin or old.origin
    value, after = widener.value, graph.state_after
    inputs, outputs = list(map(value, graph.inputs)), list(map(value, graph.outputs))
    state = {name: (value(before), value(after[name])) for name, before in graph.state_before.items()}
    return Graph(inputs, widener.g.nodes, outputs, state)
