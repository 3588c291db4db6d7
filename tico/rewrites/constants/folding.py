"""Constants that are computed from other constants, but only when a device asks for them.

So lowering reads no weight, and preparing the weights holds one extra tensor at a time.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from tico.ir import Builder, Data, Node, Op, Rewriter, TensorData, Value, ops, rewrites

if TYPE_CHECKING:
    import torch

_KEPT_BYTES = 1 << 16
_MOST_STEPS = 100
"""A longer recipe is computed at once. Followed later, it would recurse too deep, and redo each shared part."""


class Derived(Data):
    """One result of a node whose operands are all constant."""

    def __init__(self, node: Node, index: int) -> None:
        super().__init__(node.outputs[index].static_shape, node.outputs[index].dtype)
        self.operands = [x.data for x in node.inputs if x.data is not None]
        self.steps: int = 1 + sum(data.steps for data in self.operands if isinstance(data, Derived))
        # A copy, so that a weight does not keep the Graph alive.
        self._node = Node(node.op, [Value.constant(data) for data in self.operands], node.attrs, node.source)
        self._index = index
        self._kept: torch.Tensor | None = None

    @property
    def operation(self) -> tuple[str, str, int]:
        """All that decides the result, but for the operands."""
        return self._node.op.name, repr(self._node.attrs), self._index

    def tensor(self) -> torch.Tensor:
        from tico.kernels import run_node

        if self._kept is not None:
            return self._kept
        result = run_node(self._node, [data.tensor() for data in self.operands])[self._index]
        if self.nbytes <= _KEPT_BYTES:
            self._kept = result
        return result

    def chunks(self) -> Iterator[memoryview]:
        return TensorData(self.tensor()).chunks()

    def _identity(self) -> Hashable:
        operands = tuple((data.key, data.shape, data.dtype) for data in self.operands)
        return *self.operation, operands


def folded(node: Node) -> list[Value] | None:
    """The node's results as constants, if its operands are constant and the CPU has its operator."""
    if node.op.name not in ops.BY_NAME or any(x.data is None for x in node.inputs):
        return None
    name = next((x.name for x in node.inputs if x.name), "")
    recipes = [Derived(node, index) for index in range(len(node.outputs))]
    return [Value.constant(x if x.steps <= _MOST_STEPS else TensorData(x.tensor()), name) for x in recipes]


@rewrites()
def fold_lazily(g: Rewriter, node: Node) -> list[Value] | None:
    return folded(node)


class FoldingBuilder(Builder):
    """A Builder whose operators give a constant at once when their operands are constant."""

    def op(self, op: Op, *inputs: Value, **attrs: Any) -> Value:
        node = self.node(op, *inputs, **attrs)
        constants = folded(node)
        if constants is None:
            return node.output
        self.nodes.pop().remove()
        return constants[0]
