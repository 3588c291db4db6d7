"""Formats by module path.

Fusion joins weights and moves products to other source lines, so a weight is known by the constants that it is made of.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from tico.ir import Data, Graph, Node, Value, ops, rewrite
from tico.program.precision import FORMATS, format_of
from tico.rewrites.constants.folding import Derived, fold_lazily

PRODUCTS = (ops.FULLY_CONNECTED, ops.BATCH_MATMUL, ops.CONV_2D, ops.CONV_3D, ops.TRANSPOSE_CONV)


def matrices_in(data: Data | None) -> Iterator[Hashable]:
    if isinstance(data, Derived):
        for operand in data.operands:
            yield from matrices_in(operand)
    elif data is not None and len(data.shape) > 1:
        yield data.key


class Owners:
    """The modules that multiply by each constant. Made before fusion, and folds the graph's constants."""

    def __init__(self, graph: Graph) -> None:
        rewrite(graph, [fold_lazily])
        self._modules: dict[Hashable, set[str]] = defaultdict(set)
        for node in graph.nodes:
            for key in matrices_in(node.inputs[1].data) if node.op in PRODUCTS else ():
                self._modules[key].add(node.source.module)

    def of(self, weight: Value) -> set[str]:
        return {module for key in matrices_in(weight.data) for module in self._modules.get(key, ())}


class Overrides:
    def __init__(self, graph: Graph, formats: Mapping[str, str]) -> None:
        self._formats = formats
        self._owners = Owners(graph)

    def of(self, node: Node) -> str:
        """The widest format among the modules whose weight the node has, or else that of its own module."""
        modules = self._owners.of(node.inputs[1]) if len(node.inputs) > 1 else set()
        return min((format_of(module, self._formats) for module in modules or [node.source.module]), key=FORMATS.index)
