"""Reading shape arithmetic: integer tensors computed from SHAPE become expressions in the dynamic dimensions."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tico.ir import Builder, Node, Op, Type, Value, ops
from tico.ir.dims import FUNCTIONS
from tico.ir.ops.declare import expect

_MOST_SIZES = 64


def _each(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda a, b, activation="NONE": np.frompyfunc(function, 2, 1)(a, b) if activation == "NONE" else None


_EVALUATORS: dict[Op, Callable[..., Any]] = {
    ops.DIMS: lambda *, values: values,
    ops.ADD: _each(operator.add),
    ops.SUB: _each(operator.sub),
    ops.MUL: _each(operator.mul),
    ops.FLOOR_DIV: _each(FUNCTIONS["floordiv"]),
    ops.MAXIMUM: _each(FUNCTIONS["max"]),
    ops.MINIMUM: _each(FUNCTIONS["min"]),
    ops.CAST: lambda x, *, dtype: x,
    ops.RESHAPE: lambda x, *, shape: x.reshape(shape),
    ops.CONCATENATION: lambda *parts, axis: np.concatenate(parts, axis),
    ops.SLICE: lambda x, *, begin, size, step: x[tuple(slice(b, b + n * s, s) for b, n, s in zip(begin, size, step))],
}


def _nested(item: Any) -> Any:
    return tuple(map(_nested, item)) if isinstance(item, list) else item


def _is_small(value: Value) -> bool:
    fixed = all(isinstance(dim, int) for dim in value.shape)
    return value.dtype.is_integer and value.dtype.itemsize >= 4 and fixed and value.numel <= _MOST_SIZES


class SizeBuilder(Builder):
    """The reader's Builder. It follows the small integer tensors whose contents are known without running."""

    def __init__(self, *, from_samsung: bool) -> None:
        super().__init__()
        self.from_samsung = from_samsung
        """Samsung TICO wrote the file, and so may have put a 1 where an operand needs a dynamic size."""
        self.declared: list[Type] = []
        """What the file says of the results of the operator that is being decoded."""
        self._known: dict[Value, np.ndarray] = {}

    def known(self, value: Value) -> np.ndarray | None:
        if value not in self._known and value.data is not None and value.dtype.is_integer and _is_small(value):
            self._known[value] = value.data.array().astype(object)
        return self._known.get(value)

    def node(self, op: Op, *inputs: Value, **attrs: Any) -> Node:
        node = super().node(op, *inputs, **attrs)
        if op in _EVALUATORS and _is_small(node.output):
            operands = [self.known(value) for value in inputs]
            result = None if any(x is None for x in operands) else _EVALUATORS[op](*operands, **node.attrs)
            if result is not None:
                self._known[node.output] = np.array(result, dtype=object)
        return node

    def integers(self, value: Value, *, flat: bool = False) -> Any:
        """An operand that is an attribute in the Graph: a dimension, or nested tuples of them."""
        known = self.known(value)
        if known is None and value.data is not None and value.dtype.is_integer:
            known = value.data.array()
        expect(known is not None, "an operand that fixes a shape is computed from data")
        assert known is not None
        return _nested((known.reshape(-1) if flat else known).tolist())
