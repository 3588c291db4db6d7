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


def is_layer(node: Node | None) -> bool:
    return node is not None and node.op is ops.FULLY_CONNECTED and all(x.data is not None for x in node.inputs[1:])


class Share:
    """`parts` parts of each value.

    `may_split` is asked about each value on the way. `cut` gives the share of a constant, an input or a state, if it
    has one. With `shares_heads`, several chips may have the same key head.
    """

    def __init__(
        self,
        parts: int,
        may_split: Callable[[Value, Split], bool],
        cut: Callable[[Value, Split], Value | None],
        shares_heads: bool = False,
    ) -> None:
        self.g = FoldingBuilder()
        self.made: dict[tuple[Value, Split], Value] = {}
        self._parts, self._may_split, self._cut, self._shares_heads = parts, may_split, cut, shares_heads

    def of(self, x: Value, split: Split | None, depth: int = 0) -> Value:
        """Raises CannotSplit unless the way back from `x` ends in what is cut, whole operands and what is `made`."""
        if split is None:
            return x
        if (x, split) not in self.made:
            if depth > _LONGEST_CHAIN or not self._may_split(x, split):
                raise CannotSplit(x)
            if x.node is None and (part := self._cut(x, split)) is not None:
                self.made[x, split] = part
            elif x.node is not None and (splits := operand_splits(x.node, split, self._shares_heads)) is not None:
                operands = [self.of(operand, part, depth + 1) for operand, part in zip(x.node.inputs, splits)]
                self._repeat(x.node, operands, split)
            else:
                raise CannotSplit(x)
        return self.made[x, split]

    def discard(self) -> None:
        for node in reversed(self.g.nodes):
            node.remove()

    def _repeat(self, node: Node, operands: list[Value], split: Split) -> None:
        sized = {name: split.resized(node.attrs[name], self._parts) for name in _SIZED_ATTRIBUTES.get(node.op, ())}
        self.g.source = node.source
        again = self.g.node(node.op, *operands, **{**node.attrs, **sized})
        for old, new in zip(node.outputs, again.outputs):
            assert new.shape == split.resized(old.static_shape, self._parts), f"{node} gave {new} for {old}"
            self.made[old, split] = new
