"""Attention that a model writes as matmul, softmax, matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import reduce

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.ir.dims import Shape, product
from tico.rewrites.match import before_reshapes, either_order, plain, scaled
from tico.rewrites.patterns.relative_masks import SATURATED_SCORE, relative_to_the_highest

_MASKED_SCORE = -1e9
"""Softmax gives a score this low no weight, if the row also has an ordinary score."""
_MOST_STEPS = 8


@dataclass
class _Scores:
    """`product * scale + sum(masks)`. The masks broadcast to `shape`."""

    product: Node
    scale: float = 1.0
    masks: list[Value] = field(default_factory=list)
    shape: Shape | None = None
    finite_masks: int = 0
    """How many of the masks may hold a finite number other than 0."""


@rewrites(ops.BATCH_MATMUL)
def fuse_attention(g: Builder, node: Node) -> Value | None:
    """Find attention whose weights nothing else reads. A query that may see no key then gives zeros, not NaN.

    Before: y = softmax((q @ k.T * scale).masked_fill(hidden, -inf) + bias) @ v
    After:  y = attention(q, k, v, where(hidden, -inf, 0) + bias, scale)
    """
    weights, v = node.inputs
    while (step := _reshape_or_cast(weights)) is not None:
        weights = step.inputs[0]
    softmax = weights.made_by(ops.SOFTMAX, alone=True)
    scores = softmax and _scores(g, softmax.inputs[0], _MOST_STEPS, SATURATED_SCORE)
    if softmax and scores and scores.finite_masks > 1:  # they compete, so each keeps its own size
        scores = _scores(g, softmax.inputs[0], _MOST_STEPS, _MASKED_SCORE)
    if not softmax or not scores or softmax.attrs["beta"] != 1 or node.attrs["adjoint_lhs"]:
        return None
    outer = (scores.shape or scores.product.output.shape)[:-2]
    q, k = scores.product.inputs
    if not scores.masks and before_reshapes(q).shape[2:] == q.shape[-2:]:
        outer = before_reshapes(q).shape[:2]  # the batch and the heads, before they were flattened for bmm
    if len(outer) > 2 or any(product(x.shape[:-2]) != product(outer) or x.dtype is not v.dtype for x in (q, k, v)):
        return None
    if product(node.output.shape[:-2]) != product(outer) or scores.product.attrs["adjoint_lhs"]:
        return None
    k = k if scores.product.attrs["adjoint_rhs"] else _swapped(g, k)
    v = _swapped(g, v) if node.attrs["adjoint_rhs"] else v
    operands = [g.at_rank(g.reshape(x, (*outer, *x.shape[-2:])), 4) for x in (q, k, v)]
    if scores.masks:
        mask = g.at_rank(reduce(g.add, [g.cast(mask, v.dtype) for mask in scores.masks]), 4)
        operands.append(relative_to_the_highest(g, mask) if scores.finite_masks > 1 else mask)
    return g.reshape(g.op(ops.ATTENTION, *operands, scale=scores.scale), node.output.shape)


def _swapped(g: Builder, x: Value) -> Value:
    return g.move_axis(x, -1, -2)


def _reshape_or_cast(x: Value) -> Node | None:
    """The producer of `x`, if it is a reshape of the leading axes or a cast between floats."""
    node = x.made_by(ops.RESHAPE, ops.CAST, alone=True)
    return node if node and node.inputs[0].shape[-2:] == x.shape[-2:] and node.inputs[0].dtype.is_float else None


def _scores(g: Builder, x: Value, steps: int, highest_fill: float) -> _Scores | None:
    if not steps or len(x.uses) != 1:
        return None
    if (node := x.made_by(ops.BATCH_MATMUL)) is not None:
        return _Scores(node)
    if (node := _reshape_or_cast(x)) is not None:
        return _scores(g, node.inputs[0], steps - 1, highest_fill)
    if (pair := scaled(x)) and pair[1] > 0 and (scores := _scores(g, pair[0], steps - 1, highest_fill)):
        scores.scale *= pair[1]
        scores.masks = [g.mul(mask, pair[1]) for mask in scores.masks]
        return scores
    node = plain(x, ops.ADD, ops.SELECT_V2)
    if node is None:
        return None
    for inner, other in either_order(node) if node.op is ops.ADD else (node.inputs[1:], node.inputs[:0:-1]):
        scores = _scores(g, inner, steps - 1, highest_fill) if inner.shape == x.shape else None
        if scores is None or scores.shape not in (None, x.shape):
            continue
        mask = other if node.op is ops.ADD else _hiding_mask(g, node, other, scores, highest_fill)
        if mask is not None:
            scores.masks.append(mask)
            scores.finite_masks += _may_be_finite(mask)
            scores.shape = x.shape
            return scores
    return None


def _may_be_finite(mask: Value) -> bool:
    choice = before_reshapes(mask).made_by(ops.SELECT_V2)
    return choice is None or any(x.scalar not in (0, -math.inf) for x in choice.inputs[1:])


def _hiding_mask(g: Builder, select: Node, fill: Value, scores: _Scores, highest_fill: float) -> Value | None:
    """The mask to add in place of `masked_fill`."""
    if fill.scalar is None or not fill.scalar <= _MASKED_SCORE or (scores.masks and fill.scalar != -math.inf):
        return None
    sides = [g.constant(min(fill.scalar, highest_fill), fill.dtype), g.constant(0, fill.dtype)]
    return g.select(select.inputs[0], *(sides if select.inputs[1] is fill else sides[::-1]))
