"""The Builder, through which converters, rewrites, decompositions and the reader make nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tico.ir import ops
from tico.ir.data import TensorData, literal
from tico.ir.dims import Dim, Sym, is_static, product
from tico.ir.dtypes import DType
from tico.ir.graph import Node, Op, Source, Value

if TYPE_CHECKING:
    import torch

Operand = Value | float | Sym
"""A number among an operator's operands takes the dtype of the Value among them."""


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class Builder:
    """Appends nodes, each with the current `source`.

    `op` makes exactly the node asked for. The named methods take negative axes, and make no node that would
    change nothing.
    """

    def __init__(self, source: Source | None = None) -> None:
        self.nodes: list[Node] = []
        self.source = source or Source()

    def node(self, op: Op, *inputs: Value, **attrs: Any) -> Node:
        self.nodes.append(Node(op, inputs, attrs, self.source))
        return self.nodes[-1]

    def op(self, op: Op, *inputs: Value, **attrs: Any) -> Value:
        return self.node(op, *inputs, **attrs).output

    def clone_with(self, node: Node, *inputs: Value, **changed: Any) -> Value:
        """The operator of `node` on other inputs, with its attributes but for those given."""
        return self.op(node.op, *inputs, **{**node.attrs, **changed})

    # Constants

    def constant(self, numbers: Any, dtype: DType) -> Value:
        """Make a constant from a number, a dimension, nested lists of numbers or a numpy array."""
        if isinstance(numbers, Sym):
            return self.cast(self.reshape(self.op(ops.DIMS, values=(numbers,)), ()), dtype)
        return Value.constant(literal(numbers, dtype))

    def tensor(self, tensor: torch.Tensor, name: str = "") -> Value:
        """A constant that shares the tensor's memory."""
        return Value.constant(TensorData(tensor), name)

    def full(self, shape: Iterable[Dim], number: float | Sym, dtype: DType) -> Value:
        return self.broadcast_to(self.constant(number, dtype), shape)

    def vector(self, dims: Iterable[Dim]) -> Value:
        """Dimensions as an int32 vector."""
        values = tuple(dims)
        return self.constant(values, DType.INT32) if is_static(values) else self.op(ops.DIMS, values=values)

    def iota(self, count: Dim, dtype: DType = DType.INT32) -> Value:
        return self.cast(self.op(ops.RANGE, start=0, limit=count, delta=1), dtype)

    # Elementwise

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.op(ops.CAST, x, dtype=dtype)

    def widen(self, x: Value) -> Value:
        """Cast half floats to float32, in which PyTorch computes them."""
        return self.cast(x, DType.FLOAT32) if x.dtype.is_half else x

    def _values(self, *operands: Operand) -> list[Value]:
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        return [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]

    def binary(self, op: Op, a: Operand, b: Operand) -> Value:
        return self.op(op, *self._values(a, b))

    def add(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.ADD, a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.SUB, a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.MUL, a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.DIV, a, b)

    def equal(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.EQUAL, a, b)

    def less(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.LESS, a, b)

    def greater(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.GREATER, a, b)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.op(ops.SELECT_V2, condition, *self._values(a, b))

    def clamp(self, x: Value, low: Operand | None, high: Operand | None) -> Value:
        if low is not None:
            x = self.binary(ops.MAXIMUM, x, low)
        return x if high is None else self.binary(ops.MINIMUM, x, high)

    def activate(self, x: Value, activation: str) -> Value:
        """Apply an `activation` attribute as an operator of its own."""
        return x if activation == "NONE" else self.op(ops.BY_NAME[activation], x)

    # Movement

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        """One size may be -1."""
        sizes = tuple(shape)
        if -1 in sizes:
            rest = x.numel // product(dim for dim in sizes if dim != -1)
            sizes = tuple(rest if dim == -1 else dim for dim in sizes)
        return x if sizes == x.shape else self.op(ops.RESHAPE, x, shape=sizes)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        axis %= x.rank + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Value, axis: int) -> Value:
        axis %= x.rank
        return self.reshape(x, x.shape[:axis] + x.shape[axis + 1 :])

    def at_rank(self, x: Value, rank: int) -> Value:
        """Add leading axes of size 1 up to `rank`, as broadcasting would."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        order = tuple(axis % x.rank for axis in perm)
        return x if order == tuple(range(x.rank)) else self.op(ops.TRANSPOSE, x, perm=order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.transpose(x, order)

    def broadcast_to(self, x: Value, shape: Iterable[Dim]) -> Value:
        sizes = tuple(shape)
        if sizes == (1,) * (len(sizes) - x.rank) + x.shape:
            return self.reshape(x, sizes)
        return self.op(ops.BROADCAST_TO, x, shape=sizes)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis %= parts[0].rank
        filled = [x for x in parts if x.shape[axis] != 0] or parts[:1]
        return filled[0] if len(filled) == 1 else self.op(ops.CONCATENATION, *filled, axis=axis)

    def slice(self, x: Value, begin: Iterable[Dim], size: Iterable[Dim], step: Iterable[int] | None = None) -> Value:
        begins, sizes = tuple(begin), tuple(size)
        steps = tuple(1 if n == 1 else stride for n, stride in zip(sizes, step or (1,) * x.rank))
        return x if sizes == x.shape else self.op(ops.SLICE, x, begin=begins, size=sizes, step=steps)

    def narrow(self, x: Value, axis: int, begin: Dim, size: Dim, step: int = 1) -> Value:
        """A slice on one axis."""
        bounds = [(begin, size, step) if i == axis % x.rank else (0, dim, 1) for i, dim in enumerate(x.shape)]
        return self.slice(x, *zip(*bounds))

    def pad(self, x: Value, padding: Iterable[tuple[Dim, Dim]], value: float = 0) -> Value:
        pairs = tuple(padding)
        return x if all(pair == (0, 0) for pair in pairs) else self.op(ops.PAD, x, padding=pairs, value=value)

    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        return self.op(ops.GATHER, x, indices, axis=axis % x.rank)

    # Along axes

    def reduce(self, op: Op, x: Value, axes: Iterable[int], keep_dims: bool = False) -> Value:
        chosen = tuple(sorted({axis % x.rank for axis in axes})) if x.rank else ()
        return self.op(op, x, axes=chosen, keep_dims=keep_dims) if chosen else x

    def on_last_axis(self, op: Op, x: Value, axis: int, **attrs: Any) -> Value:
        """Apply along `axis` an operator that keeps the shape and works only on the last axis."""
        if not x.rank:
            return self.reshape(self.op(op, self.reshape(x, (1,)), **attrs), ())
        return self.move_axis(self.op(op, self.move_axis(x, axis, -1), **attrs), -1, axis)

    def matmul(self, a: Value, b: Value, *, adjoint_lhs: bool = False, adjoint_rhs: bool = False) -> Value:
        return self.op(ops.BATCH_MATMUL, a, b, adjoint_lhs=adjoint_lhs, adjoint_rhs=adjoint_rhs)
