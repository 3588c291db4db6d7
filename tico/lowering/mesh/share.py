"""Builds the nodes that compute one chip's share of a value."""

from __future__ import annotations

from collections.abc import Callable

from tico.ir import Node, Value, ops
from tico.lowering.mesh.axes import Split, operand_splits
from tico.rewrites.constants.folding import FoldingBuilder

_LONGEST_CHAIN = 100
_SIZED_ATTRIBUTES = {ops.RESHAPE: ("shape",), ops.BROADCAST_TO: ("shape",), ops.SLICE: ("begin", "size")}


class CannotSplit(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


class Share:
    """`parts` parts of each value, from part `first` on. `may_split` is asked about each value on the way."""

    def __init__(self, first: int, parts: int, may_split: Callable[[Value, Split], bool]) -> None:
        self.g = FoldingBuilder()
        self.made: dict[tuple[Value, Split], Value] = {}
        self._first, self._parts, self._may_split = first, parts, may_split

    def of(self, x: Value, split: Split | None, depth: int = 0) -> Value:
        """Raises CannotSplit unless the way back from `x` ends in constants, whole operands and what is `made`."""
        if split is None:
            return x
        if (x, split) not in self.made:
            if depth > _LONGEST_CHAIN or not self._may_split(x, split):
                raise CannotSplit(x)
            if x.data is not None:
                self.made[x, split] = self._cut(x, split)
            elif x.node is not None and (splits := operand_splits(x.node, split)) is not None:
                operands = [self.of(operand, part, depth + 1) for operand, part in zip(x.node.inputs, splits)]
                self._repeat(x.node, operands, split)
            else:
                raise CannotSplit(x)
        return self.made[x, split]

    def discard(self) -> None:
        for node in reversed(self.g.nodes):
            node.remove()

    def _cut(self, constant: Value, split: Split) -> Value:
        g, shape = self.g, constant.static_shape
        parts = g.narrow(g.reshape(constant, split.unfolded(shape)), 1, self._first, self._parts)
        return g.reshape(parts, split.resized(shape, self._parts))

    def _repeat(self, node: Node, operands: list[Value], split: Split) -> None:
        sized = {name: split.resized(node.attrs[name], self._parts) for name in _SIZED_ATTRIBUTES.get(node.op, ())}
        self.g.source = node.source
        again = self.g.node(node.op, *operands, **{**node.attrs, **sized})
        for old, new in zip(node.outputs, again.outputs):
            assert new.shape == split.resized(old.static_shape, self._parts), f"{node} gave {new} for {old}"
            self.made[old, split] = new
