"""Quantised weights on the host. Each is dequantised once, and then multiplied as any float weight is."""

from collections.abc import Hashable, Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tico.devices.cpu.weights import dense_copy
from tico.ir import Builder, Data, Graph, Node, Rewrite, TensorData, Value, rewrite
from tico.ir.quantized import quantized_weights
from tico.rewrites.constants.folding import folded

Storages = WeakValueDictionary[Hashable, torch.UntypedStorage]
"""The floats that some kernel still holds, which the schedules of other shapes and entry points then share."""


class _Shared(Data):
    def __init__(self, recipe: Data, storages: Storages) -> None:
        super().__init__(recipe.shape, recipe.dtype)
        self._recipe, self._storages = recipe, storages

    def tensor(self) -> Tensor:
        if (storage := self._storages.get(key := (self._recipe.key, self.dtype))) is None:
            whole = self._recipe.tensor()
            if not whole.is_contiguous() or whole.untyped_storage().nbytes() != self.nbytes:
                whole = dense_copy(whole)
            storage = self._storages[key] = whole.untyped_storage()
        return torch.empty(0, dtype=self.dtype.to_torch(), device="cpu").set_(storage).view(self.shape)

    def chunks(self) -> Iterator[memoryview]:
        return TensorData(self.tensor()).chunks()

    def _identity(self) -> Hashable:
        return self._recipe.key


def fold_quantized_weights(graph: Graph, storages: Storages) -> None:
    """Make constants of them, which are computed when a kernel first asks."""
    wanted = set(quantized_weights(graph))
    if not wanted:
        return
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
    last = {x for node in (*graph.nodes, graph.end) if wanted.isdisjoint(node.outputs) for x in node.inputs}

    def fold(g: Builder, node: Node) -> list[Value] | None:
        constants = None if wanted.isdisjoint(node.outputs) else folded(node)
        for old, new in zip(node.outputs, constants or ()):
            assert new.data is not None
            new.data = _Shared(new.data, storages) if old in last else new.data
        return constants

    rewrite(graph, [Rewrite("fold_quantized_weights", None, fold)])
