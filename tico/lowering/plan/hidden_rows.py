"""Finds spelled-out attention whose mask may hide a whole row. PyTorch gives NaN there, and a chip does not."""

from __future__ import annotations

import math
from functools import reduce

from tico.ir import DType, Graph, Node, Source, Value, ops, rewrite
from tico.ir.digits import Digits
from tico.lowering.select.nonfinite import tested_values
from tico.program.steps import HiddenRows
from tico.rewrites.constants.folding import FoldingBuilder
from tico.rewrites.match import scaled
from tico.rewrites.share_subexpressions import share_subexpressions

_LARGEST_MASK = 1 << 22
_MOST_STEPS = 12
_KEEP_PLACES = (ops.RESHAPE, ops.TRANSPOSE, ops.SLICE)


def hidden_rows_of(graph: Graph) -> HiddenRows | None:
    """A check for the host, of the masks that follow from the inputs. It is made before fusion takes them apart."""
    softmaxes = [node for node in graph.nodes if node.op is ops.SOFTMAX and _weighs_values(node.output)]
    if not softmaxes:
        return None
    finder, tested = _Finder(graph), tested_values(graph)
    g, found = finder.g, dict[Source, list[Value]]()
    for node in softmaxes:
        if node.output not in tested and (hidden := finder.hidden(node.inputs[0], _MOST_STEPS)) is not None:
            rows = g.reshape(g.reduce(ops.REDUCE_ALL, hidden, [-1]), (-1,))
            found.setdefault(node.source, []).append(g.reduce(ops.REDUCE_ANY, rows, [0], keep_dims=True))
    if not found:
        return None
    check = Graph(finder.inputs, g.nodes, [g.concat(flags, 0) for flags in found.values()])
    rewrite(check, [share_subexpressions])
    return HiddenRows(check, list(found))


def _weighs_values(x: Value) -> bool:
    (reader, *others) = x.uses
    if reader.op in (ops.RESHAPE, ops.CAST) and not others:
        return _weighs_values(reader.output)
    return reader.op is ops.BATCH_MATMUL and not others


class _Finder:
    """Builds a graph of its own, over copies of the inputs."""

    def __init__(self, graph: Graph) -> None:
        self.g = FoldingBuilder()
        self.inputs = [Value(x.shape, x.dtype, name=x.name) for x in graph.inputs]
        self._copies = dict(zip(graph.inputs, self.inputs))
        behind_a_layer = Digits(graph).behind_a_layer
        for node in graph.nodes:  # what no mask needs is dropped with the rest of the unused nodes
            if node.output not in behind_a_layer and all(map(self._is_known, node.inputs)):
                self._copy(node)

    def _is_known(self, x: Value) -> bool:
        return (x.data is not None or x in self._copies) and int(x.numel) <= _LARGEST_MASK

    def _copy_of(self, x: Value) -> Value:
        return self._copies[x] if x.data is None else Value.constant(x.data)

    def _copy(self, node: Node) -> None:
        operands = list(map(self._copy_of, node.inputs))
        if len(node.outputs) == 1 and not node.op.nests:
            self._copies[node.output] = self.g.clone_with(node, *operands)

    def hidden(self, x: Value, steps: int) -> Value | None:
        """Booleans that broadcast to `x`, and are true where a mask makes it -inf. None if none can."""
        g, node = self.g, x.node
        if x.scalar is not None:
            return g.constant(True, DType.BOOL) if x.scalar == -math.inf else None
        if node is None:
            return g.equal(self._copy_of(x), -math.inf) if self._is_known(x) else None
        if not steps:
            return None
        if (pair := scaled(x)) and pair[1] > 0:
            return self.hidden(pair[0], steps - 1)
        if node.op in (ops.CAST, ops.BROADCAST_TO) and node.inputs[0].dtype.is_float:
            return self.hidden(node.inputs[0], steps - 1)
        if node.op in _KEEP_PLACES:
            return self._moved(node, self.hidden(node.inputs[0], steps - 1))
        if node.op not in (ops.ADD, ops.SELECT_V2):
            return None
        sides = [self.hidden(operand, steps - 1) for operand in node.inputs[-2:]]
        parts = [side for side in sides if side is not None]
        if not parts or (node.op is ops.SELECT_V2 and not self._is_known(node.inputs[0])):
            return None
        conditions = [self._copy_of(operand) for operand in node.inputs[:-2]]
        if math.prod(ops.broadcast_shapes(*(part.shape for part in (*conditions, *parts)))) > _LARGEST_MASK:
            return None
        if node.op is ops.ADD:
            return reduce(lambda a, b: g.binary(ops.LOGICAL_OR, a, b), parts)
        return g.select(conditions[0], *(side or g.constant(False, DType.BOOL) for side in sides))

    def _moved(self, move: Node, hidden: Value | None) -> Value | None:
        (x,) = move.inputs
        if hidden is None or int(x.numel) > _LARGEST_MASK:
            return None
        return self.g.clone_with(move, self.g.broadcast_to(hidden, x.shape))
