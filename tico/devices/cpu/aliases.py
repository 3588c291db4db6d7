"""Which values share memory: what a kernel may overwrite, and which results need no copy."""

from collections.abc import Collection

from tico.ir import Graph, Node, Op, Value, ops

_ALLOCATING = {
    *(ops.ELEMENTWISE - {ops.CAST}),
    *(ops.REDUCTIONS - {ops.REDUCE_PROD}),
    *(ops.FULLY_CONNECTED, ops.BATCH_MATMUL, ops.LAYER_NORM, ops.RMS_NORM, ops.ATTENTION, ops.SOFTMAX, ops.LOG_SOFTMAX),
    *(ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.CONV_3D, ops.TRANSPOSE_CONV, ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D),
    *(ops.CONCATENATION, ops.PAD, ops.TILE, ops.REVERSE_V2, ops.CUMSUM, ops.ARG_MAX, ops.ARG_MIN, ops.RESIZE_BILINEAR),
    *(ops.GATHER, ops.GATHER_ND, ops.GATHER_ELEMENTS, ops.SCATTER_ND, ops.DYNAMIC_UPDATE_SLICE),
    *(ops.EXPERTS_IN, ops.EXPERTS_OUT),
}
"""These operators allocate exactly their result. Any other's result is assumed to be a view of its operands."""

_REARRANGING = (ops.RESHAPE, ops.TRANSPOSE)


class Aliases:
    """Alias analysis of one Graph. `allocating` names more operators that allocate their result."""

    def __init__(self, graph: Graph, allocating: Collection[Op]) -> None:
        self._graph = graph
        self._roots: dict[Value, frozenset[Value]] = {}
        """For each value, the allocated results whose memory it may share."""
        self._whole: dict[Value, Value] = {}
        """For a value that is an allocated result, or a reshape or transpose of one, that result."""
        self._last_reader: dict[Value, Node] = {}
        for node in (*graph.nodes, graph.end):
            roots = frozenset().union(*(self._roots.get(value, ()) for value in node.inputs))
            self._last_reader.update(dict.fromkeys(roots, node))
            converts = node.op is ops.CAST and node.inputs[0].dtype is not node.output.dtype
            if node.op in _ALLOCATING or node.op in allocating or converts:
                roots, self._whole[node.output] = frozenset(node.outputs), node.output
            elif node.op in _REARRANGING and node.inputs[0] in self._whole:
                self._whole[node.output] = self._whole[node.inputs[0]]
            self._roots.update(dict.fromkeys(node.outputs, roots))

    def may_overwrite(self, node: Node, operand: Value) -> bool:
        root = self._whole.get(operand)
        if root is None or operand.type != node.output.type or self._last_reader[root] is not node:
            return False
        # Another view of the same memory would be read after it is written.
        return not any(root in self._roots.get(other, ()) for other in node.inputs if other is not operand)

    def owned_results(self) -> set[int]:
        """The indices of the graph's results that can be returned without a copy."""
        owners: dict[Value, int] = {}
        for place, value in enumerate(self._graph.end.inputs):
            if value in self._whole:
                owners[self._whole[value]] = place  # the last, so that a state wins over an output
        return set(owners.values())
