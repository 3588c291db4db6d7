"""Constant folding: a node whose operands are all constant becomes a recipe for each of its results.

Export, `cpu` and lowering differ only in which nodes they fold and in when they evaluate a recipe. Lowering leaves
that until a device asks for the weight, so it reads no weight itself, and an upload holds one extra tensor at a time.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tico.ir import Builder, Data, Node, Op, Rewriter, TensorData, Value, rewrites
from tico.kernels import KERNELS, run_node

_KEPT_BYTES = 1 << 16
_MOST_STEPS = 100
"""A longer recipe is evaluated at once. Evaluating it later would recurse too deep, and redo each shared part."""


class Derived(Data):
    """A recipe: one result of `node` on constant operands, computed each time that it is asked for."""

    def __init__(self, node: Node, index: int, operands: Sequence[Data]) -> None:
        super().__init__(node.outputs[index].static_shape, node.outputs[index].dtype)
        self.op, self.operands = node.op, operands
        self.differs_by_chip = any(data.differs_by_chip for data in operands)
        self.steps: int = 1 + sum(data.steps for data in operands if isinstance(data, Derived))
        # The node is copied, so that a weight does not keep the Graph alive.
        self.node = Node(node.op, [Value.constant(data) for data in operands], node.attrs, node.source)
        self._index = index
        self._kept: Tensor | None = None

    @property
    def operation(self) -> tuple[str, str, int]:
        """Everything that decides the result, apart from the operands."""
        return self.op.name, repr(self.node.attrs), self._index

    def apply(self, operands: Sequence[Tensor]) -> Tensor:
        """The result from the operands' tensors. An elementwise operator also takes slices of them."""
        return run_node(self.node, operands)[self._index]

    def tensor(self) -> Tensor:
        if self._kept is not None:
            return self._kept
        result = self.apply([data.tensor() for data in self.operands])
        if self.nbytes <= _KEPT_BYTES:
            self._kept = result
        return result

    def chunks(self) -> Iterator[memoryview]:
        return TensorData(self.tensor()).chunks()

    def _identity(self) -> Hashable:
        operands = tuple((data.key, data.shape, data.dtype) for data in self.operands)
        return *self.operation, operands


def recipes(node: Node, operands: Sequence[Data] | None = None) -> list[Derived]:
    """A recipe for each result, or none unless the operands are constant and the operator has a CPU kernel.

    `operands` stand in for the data of the node's own.
    """
    if operands is None:
        operands = [x.data for x in node.inputs if x.data is not None]
    if node.op not in KERNELS or not node.op.folds or len(operands) < len(node.inputs):
        return []
    return [Derived(node, index, operands) for index in range(len(node.outputs))]


def folded(node: Node) -> list[Value] | None:
    """The node's results as constants that are not yet evaluated, under the name of its first named operand."""
    name = next((x.name for x in node.inputs if x.name), "")
    return [
        Value.constant(x if x.steps <= _MOST_STEPS else TensorData(x.tensor()), name) for x in recipes(node)
    ] or None


@rewrites()
def fold_lazily(g: Rewriter, node: Node) -> list[Value] | None:
    return folded(node)


class FoldingBuilder(Builder):
    """A Builder that folds an operator as soon as it is made, if its operands are constant."""

    def op(self, op: Op, *inputs: Value, **attrs: Any) -> Value:
        node = self.node(op, *inputs, **attrs)
        constants = folded(node)
        if constants is None:
            return node.output
        self.nodes.pop().remove()
        return constants[0]
