"""Reading shape arithmetic: integer tensors computed from SHAPE become expressions in the dynamic dimensions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tico.circle.expressions import INT64, Expressions
from tico.circle.limits import LIMITS, within
from tico.ir import Builder, Dim, DType, Node, Op, Shape, Sym, Type, Value, ops
from tico.ir.dims import FUNCTIONS, Symbol, is_static
from tico.ir.ops.declare import expect

_MOST_RANK = LIMITS["rank"].most
_MOST_SIZES = 2 * _MOST_RANK
_MOST_NUMPY_RANK = 32  # for broadcasting and iterating
_RANGES = {DType.INT32: range(-(2**31), 2**31), DType.INT64: INT64}

_ARITHMETIC: dict[Op, Callable[[Dim, Dim], Dim]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.FLOOR_DIV: FUNCTIONS["floordiv"],
    ops.MAXIMUM: FUNCTIONS["max"],
    ops.MINIMUM: FUNCTIONS["min"],
}
_MOVEMENT: dict[Op, Callable[..., Any]] = {
    ops.DIMS: lambda *, values: values,
    ops.CAST: lambda x, *, dtype: x,
    ops.RESHAPE: lambda x, *, shape: x.reshape(shape),
    ops.CONCATENATION: lambda *parts, axis: np.concatenate(parts, axis),
    ops.SLICE: lambda x, *, begin, size, step: x[tuple(slice(b, b + n * s, s) for b, n, s in zip(begin, size, step))],
}
_FOLLOWED = {*_ARITHMETIC, *_MOVEMENT}


def _is_small(value: Value) -> bool:
    is_index = value.dtype is DType.INT32 or value.dtype is DType.INT64
    if not is_index or value.rank > _MOST_NUMPY_RANK or not is_static(value.shape):
        return False
    return math.prod(n or 1 for n in value.static_shape) <= _MOST_SIZES


class SizeBuilder(Builder):
    """The reader's Builder. It follows the small integer tensors whose contents are known without running.

    It also holds each rank and each dynamic size to the limits, before the next operator computes with it.
    """

    def __init__(self, *, from_samsung: bool) -> None:
        super().__init__()
        self.from_samsung = from_samsung
        """Samsung TICO wrote the file, and so may have put a 1 where an operand needs a dynamic size."""
        self.declared: list[Type] = []
        """What the file says of the results of the operator that is being decoded."""
        self.symbols: frozenset[Symbol] = frozenset()
        """The symbols that the inputs' shapes define."""
        self.expressions = Expressions()
        self._known: dict[Value, np.ndarray] = {}

    def can_compute(self, item: Any) -> bool:
        """Whether the inputs give every symbol in a dimension, or in a nest of tuples."""
        if isinstance(item, tuple):
            return all(map(self.can_compute, item))
        return self.expressions.check(item).symbols <= self.symbols

    def known(self, value: Value) -> np.ndarray | None:
        if value.data is not None and value not in self._known and _is_small(value):
            self._known[value] = value.data.array().astype(object)
        return self._known.get(value)

    def node(self, op: Op, *inputs: Value, **attrs: Any) -> Node:
        if self.symbols and op is ops.CONCATENATION:
            sizes = {x.shape[attrs["axis"]] for x in inputs}
            within("terms", len({atoms for size in sizes if isinstance(size, Sym) for atoms, _ in size.terms}))
        self.nodes.append(node := Node(op, inputs, attrs, self.source))
        result = node.outputs[0]
        if len(result.shape) > _MOST_RANK:
            within("rank", result.rank, op)
        if self.symbols:
            self.expressions.check_product(result.shape)
        if op in _FOLLOWED and _is_small(result):
            self._follow(node)
        return node

    def _follow(self, node: Node) -> None:
        if not all(x.data is not None or x in self._known for x in node.inputs):
            return
        operands: list[Any] = [self.known(value) for value in node.inputs]
        if any(x is None for x in operands) or node.attrs.get("activation", "NONE") != "NONE":
            return
        if node.op in _MOVEMENT:
            result = np.array(_MOVEMENT[node.op](*operands, **node.attrs), dtype=object)
        elif node.op is ops.FLOOR_DIV and 0 in operands[1].reshape(-1).tolist():
            return
        else:
            for pair in np.broadcast(*operands) if node.op is ops.MUL else ():
                self.expressions.check_product(pair, "terms")
            result = np.array(np.frompyfunc(_ARITHMETIC[node.op], 2, 1)(*operands), dtype=object)
        # What overflows is left to the kernels, which wrap around where Python's integers would grow without end.
        held = _RANGES[node.output.dtype]
        if all(self.expressions.check(n) if isinstance(n, Sym) else n in held for n in result.flat):
            self._known[node.output] = result

    def sizes(self, value: Value, most: int = _MOST_SIZES) -> Shape:
        """An operand that is an attribute in the Graph, in row-major order."""
        known = self.known(value)
        if known is None and value.data is not None and value.dtype.is_integer:
            expect(value.nbytes <= most * value.dtype.itemsize, "an operand that fixes a shape is too long")
            known = value.data.array()
        expect(known is not None, "an operand that fixes a shape is computed from data, or holds no integers")
        assert known is not None
        return tuple(known.reshape(-1).tolist())

    def size(self, value: Value) -> Dim:
        (size,) = self.sizes(value)
        return size

    def pairs(self, value: Value) -> tuple[tuple[Dim, Dim], ...]:
        expect(value.shape[1:] == (2,), "the padding needs a pair for each axis")
        sizes = self.sizes(value)
        return tuple(zip(sizes[::2], sizes[1::2]))
