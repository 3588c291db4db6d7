"""Constants of which each chip has its own part. They let one lowering serve all chips."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from tico.errors import DeviceError
from tico.ir import Builder, Data, Graph, Node, Value, ops
from tico.lowering.fusion.experts import EACH_EXPERT
from tico.lowering.mesh.axes import Split
from tico.lowering.rules.collective import CHIPS_OWN
from tico.program.per_chip import Shards
from tico.rewrites.constants.folding import Derived

_WEIGHTS = {ops.FULLY_CONNECTED: (1, 2), EACH_EXPERT: (1,), ops.GATHER: (0,), ops.PAGED_ATTENTION: (5,)}
"""The operands whose numbers lowering never looks at."""


class Part(Data):
    """One part of `whole` on each chip. With fewer parts than chips, neighbours have the same."""

    differs_by_chip = True

    def __init__(self, whole: Data, split: Split) -> None:
        super().__init__(split.resized(whole.shape, 1), whole.dtype)
        self.whole, self.split = whole, split

    def on_each(self, chips: int) -> list[Tensor]:
        axis, count = self.split.axis, self.split.count
        parts = self.whole.tensor().unflatten(axis, (-1, count, self.split.run)).unbind(axis + 1)
        return [parts[chip * count // chips].flatten(axis, axis + 1) for chip in range(chips)]

    def tensor(self) -> Tensor:
        raise DeviceError(
            "The calls would depend on numbers that differ from chip to chip, and a mesh runs the same on all. "
            'Use parallel="data", or one chip.'
        )

    def chunks(self) -> Iterator[memoryview]:
        yield self.tensor().numpy().data

    def _identity(self) -> Hashable:
        return Part, self.whole.key, self.whole.shape, self.split


def part_of(constant: Value, split: Split) -> Value:
    assert constant.data is not None
    return constant if split.count == 1 else Value.constant(Part(constant.data, split), constant.name)


def shards_of(recipe: Any, chips: int) -> Any:
    """`recipe` is the `tensor` method of a constant that differs by chip."""
    return Shards(_on_each(recipe.__self__, chips))


def _on_each(data: Data, chips: int) -> list[Tensor]:
    if isinstance(data, Part):
        return data.on_each(chips)
    if isinstance(data, Derived) and data.differs_by_chip:
        return [data.apply(operands) for operands in zip(*(_on_each(x, chips) for x in data.operands))]
    return [data.tensor()] * chips


def hide_parts(graph: Graph) -> None:
    """Put an operator before each such constant that is no weight, so that no rewrite or rule goes by its numbers."""
    g = Builder()
    for node in graph.nodes:
        g.source = node.source
        for x in dict.fromkeys(x for place, x in enumerate(node.inputs) if _needs_hiding(node, place)):
            node.replace_input(x, g.op(CHIPS_OWN, x))
        g.nodes.append(node)
    graph.nodes = g.nodes


def _needs_hiding(node: Node, place: int) -> bool:
    x = node.inputs[place]
    is_weight = place in _WEIGHTS.get(node.op, ()) and x.dtype.is_float and x.numel != 1
    return x.data is not None and x.data.differs_by_chip and not is_weight
