"""Folding a spelling that the writer marked back into its one operator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tico.circle.notes import from_json
from tico.ir import Builder, GraphError, Node, Value, ops
from tico.ir.spellings import Speller


def _same_attr(ours: Any, read: Any) -> bool:
    # Options are float32 in the file.
    with np.errstate(over="ignore"):
        return ours == read or (isinstance(ours, float) and np.float32(ours).item() == read)


def _is_spelling(pairs: list[tuple[Value, Value]], operands: dict[Value, Value]) -> bool:
    """Whether each value that was read is computed just as its partner in the spelling is."""
    seen = set()
    while pairs:
        pair = ours, read = pairs.pop()
        if pair in seen or operands.get(ours) is read:
            continue
        seen.add(pair)
        if ours in operands or ours.dtype is not read.dtype:
            return False
        if ours.data is not None:
            if (
                read.data is None
                or ours.shape != read.shape
                or ours.data.array().tobytes() != read.data.array().tobytes()
            ):
                return False
            continue
        a, b = ours.node, read.node
        if a is None or b is None or a.op is not b.op or len(a.inputs) != len(b.inputs):
            return False
        if a.outputs.index(ours) != b.outputs.index(read) or not all(
            _same_attr(a.attrs[k], b.attrs[k]) for k in a.attrs
        ):
            return False
        pairs.extend(zip(a.inputs, b.inputs))
    return True


def fold_span(
    g: Builder, speller: Speller, name: str, attrs: dict[str, Any], operands: Sequence[Value], results: Sequence[Value]
) -> Node | None:
    """The marked operator, if `results` really are its spelling on `operands`."""
    if name not in ops.BY_NAME:
        return None
    try:
        node = Node(ops.BY_NAME[name], operands, {key: from_json(item) for key, item in attrs.items()}, g.source)
    except (GraphError, TypeError):
        return None
    spelling = speller(node)
    if spelling is not None and len(results) == len(node.outputs):
        pairs = list(zip(spelling.outputs, results))
        if _is_spelling(pairs, dict(zip(spelling.inputs, operands))):
            g.nodes.append(node)
            return node
    for value in operands:
        value.uses.pop(node, None)
    return None
