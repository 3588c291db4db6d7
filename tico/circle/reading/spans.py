"""Folding a decomposition that the writer marked back into its one operator."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, get_type_hints

import numpy as np

from tico.circle.limits import BeyondLimit
from tico.circle.notes import from_json
from tico.circle.reading.sizes import SizeBuilder
from tico.errors import TicoError
from tico.ir import Data, Node, Op, Shape, Sym, Value, ops
from tico.ir.decompositions import Decomposer
from tico.ir.ops.movement import Padding
from tico.ir.ops.spatial import Ints


def _is_shape(item: Any) -> bool:
    return type(item) is tuple and all(type(dim) in (int, Sym) for dim in item)


_KINDS: dict[Any, Callable[[Any], bool]] = {
    float: lambda item: type(item) in (float, bool) or (type(item) is int and -(2**63) <= item < 2**63),
    Ints: lambda item: type(item) is tuple and all(type(n) is int for n in item),
    Shape: _is_shape,
    Padding: lambda item: type(item) is tuple and all(_is_shape(pair) and len(pair) == 2 for pair in item),
}
"""The test of an attribute's value, by its annotation. Any other annotation is a class, which has to match."""


@cache
def _annotations(op: Op) -> dict[str, Any]:
    return get_type_hints(op.infer)


def _are_attributes(op: Op, attrs: dict[str, Any]) -> bool:
    """Check the attributes' types. A decomposition would take the text "1e-5" for a number, and a kernel not."""
    kinds = _annotations(op)
    return all(
        _KINDS[kinds[key]](item) if kinds[key] in _KINDS else type(item) is kinds[key] for key, item in attrs.items()
    )


def _may_decompose_into(node: Node, length: int) -> bool:
    """A dilated pool takes an operator a tap, and a recurrence a step, so a few bytes could ask for billions."""
    if node.op is ops.RECURRENT:
        return isinstance(node.output.shape[0], Sym) or node.output.shape[0] <= length
    dilated = node.op is ops.MAX_POOL_2D and node.attrs["dilation"] != (1, 1)
    return not dilated or sum(node.attrs["kernel"]) - 2 <= length


def _same_attr(ours: Any, read: Any) -> bool:
    with np.errstate(over="ignore"):  # options are float32 in the file
        return ours == read or (isinstance(ours, float) and np.float32(ours).item() == read)


def _bytes(data: Data) -> bytes:
    return b"".join(data.chunks())


def _pairs_in_loops(
    ours: Node, read: Node, partners: dict[Value, Value], outside: dict[Value, Value]
) -> list[tuple[Value, Value]]:
    """What has to match in two loops. Carried inputs become `partners`, and the others stand for values `outside`."""
    carried = len(ours.outputs)
    pairs = list(zip(ours.inputs[:carried], read.inputs))
    for name in ours.attrs:
        partners.update(zip(ours.attrs[name].inputs[:carried], read.attrs[name].inputs))
        pairs += zip(ours.attrs[name].outputs, read.attrs[name].outputs)
        for loop in (ours, read):
            outside.update(zip(loop.attrs[name].inputs[carried:], loop.inputs[carried:]))
    return pairs


def _is_decomposition(pairs: list[tuple[Value, Value]], operands: dict[Value, Value]) -> bool:
    """Whether each value that was read is computed just as its partner in the decomposition is."""
    seen = set()
    outside: dict[Value, Value] = {}
    while pairs:
        pair = ours, read = tuple(outside.get(x, x) for x in pairs.pop())
        given = operands.get(ours)
        # A loop that was read has its own copies of the constants that it is given.
        if pair in seen or given is read or (given and given.data is not None and given.data is read.data):
            continue
        seen.add(pair)
        if ours in operands or ours.dtype is not read.dtype:
            return False
        if ours.data is not None:
            if read.data is None or ours.shape != read.shape or _bytes(ours.data) != _bytes(read.data):
                return False
            continue
        a, b = ours.node, read.node
        if a is None or b is None or a.op is not b.op or a.outputs.index(ours) != b.outputs.index(read):
            return False
        if a.op is ops.WHILE and len(a.outputs) == len(b.outputs):
            pairs += _pairs_in_loops(a, b, operands, outside)
            continue
        if a.op.nests or len(a.inputs) != len(b.inputs):
            return False
        if a.attrs != b.attrs and not all(_same_attr(a.attrs[k], b.attrs[k]) for k in a.attrs):
            return False
        pairs.extend(zip(a.inputs, b.inputs))
    return True


def fold_span(
    g: SizeBuilder,
    decomposer: Decomposer,
    name: str,
    noted: dict[str, Any],
    operands: Sequence[Value],
    results: Sequence[Value],
    length: int,
) -> Node | None:
    """The marked operator, if `results` really are its decomposition on `operands`, in `length` operators at most."""
    node = decomposition = None
    try:
        op, attrs = ops.BY_NAME[name], {key: from_json(item, g.expressions) for key, item in noted.items()}
        if not op.nests and _are_attributes(op, attrs) and g.can_compute(tuple(attrs.values())):
            g.expressions.check_product(attrs.get("shape", ()))
            node = Node(op, operands, attrs, g.source)
            g.expressions.check_product(node.output.shape)
            decomposition = decomposer(node) if _may_decompose_into(node, length) else None
    except BeyondLimit:
        raise
    except (TicoError, LookupError, ValueError, TypeError, ArithmeticError):
        pass  # a later release may mark operators, or give them attributes, that this one does not know
    if node is None:
        return None
    if decomposition is not None and len(results) == len(node.outputs):
        pairs = list(zip(decomposition.outputs, results))
        if _is_decomposition(pairs, dict(zip(decomposition.inputs, operands))):
            g.nodes.append(node)
            return node
    for value in operands:
        value.uses.pop(node, None)
    return None
