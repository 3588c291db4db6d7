"""Masks that move a whole row of scores far from 0, where bfloat16 no longer tells its keys apart."""

from __future__ import annotations

import math

import numpy as np

from tico.ir import Builder, DType, Node, Rewriter, Value, ops, rewrites
from tico.ir.digits import PRODUCTS
from tico.rewrites.match import scaled

SATURATED_SCORE = -1e30
"""A score plus this number rounds to this number, so adding it is the same as `masked_fill` with it."""
_ABSORBING = 2.0**26
"""Added to a number of this size, float32 keeps next to nothing of a score."""
_HARMLESS = 64
_LARGEST_CONSTANT = 1 << 22
_MOST_STEPS = 12
_MOVES = (ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.BROADCAST_TO, ops.TILE, ops.PAD, ops.CAST)


@rewrites(ops.ATTENTION)
def make_mask_relative(g: Rewriter, node: Node) -> Value | None:
    """Take each row of a mask relative to its highest number, unless the mask only hides keys and adds a small bias.

    Before: y = attention(q, k, v, m)      with m = padding * -1e4 + future * -1e4
    After:  y = attention(q, k, v, m - max(m, -1))
    """
    q, k, v, *masks = node.inputs
    if not masks:
        return None
    if (key := ("relative", masks[0])) not in g.memo:
        g.memo[key] = relative_to_the_highest(g, masks[0]) if _may_move_a_row(masks[0]) else None
    return g.memo[key] and g.clone_with(node, q, k, v, g.memo[key])


def relative_to_the_highest(g: Builder, mask: Value) -> Value:
    """A mask that means the same in bfloat16, which cannot tell -1e9 from -1e9 - 1e4.

    Where even the highest of a row absorbs the scores, the keys that have it share the weight equally.
    """
    wide = g.widen(mask)
    highest = g.reduce(ops.REDUCE_MAX, wide, [-1], keep_dims=True)
    is_highest = g.equal(wide, g.clamp(highest, float(np.finfo(wide.dtype.storage).min), None))  # and not -inf
    shared = g.select(is_highest, g.constant(SATURATED_SCORE, wide.dtype), -math.inf)
    return g.cast(g.select(g.less(highest, -_ABSORBING), shared, g.sub(wide, highest)), mask.dtype)


def _is_relative(mask: Value) -> bool:
    cast = mask.made_by(ops.CAST)
    choice = (cast.inputs[0] if cast else mask).made_by(ops.SELECT_V2)
    difference = choice and choice.inputs[2].made_by(ops.SUB)
    return bool(difference and difference.inputs[1].made_by(ops.REDUCE_MAX))


def _may_move_a_row(mask: Value) -> bool:
    if mask.data is None:
        return not _is_relative(mask) and _absorbing_terms(mask, _MOST_STEPS) > 1
    if int(mask.numel) > _LARGEST_CONSTANT:
        return False
    sizes = mask.data.tensor().amax(-1).abs().float()
    return bool(((sizes >= _HARMLESS) & (sizes < _ABSORBING)).any())


def _absorbing_terms(x: Value, steps: int) -> float:
    """How many finite terms of `x` can absorb a score. Infinite if a term may be large and yet not do that."""
    if x.data is not None:
        if int(x.numel) > _LARGEST_CONSTANT:
            return 0
        sizes = x.data.tensor().float().abs().nan_to_num(0, 0)
        return math.inf if ((sizes >= _HARMLESS) & (sizes < _ABSORBING)).any() else float((sizes >= _ABSORBING).any())
    node = x.node
    if x.dtype is DType.BOOL or (node is None and x.dtype.is_integer) or (node and node.op in PRODUCTS):
        return 0  # a mask of ones and zeros, or a bias that is rounded already
    if node is None or not steps:
        return math.inf
    if pair := scaled(x):
        size = abs(pair[1])
        return 1 if size >= _ABSORBING else math.inf if size >= _HARMLESS else _absorbing_terms(pair[0], steps - 1)
    if node.op in (ops.ADD, ops.SUB):
        return sum(_absorbing_terms(operand, steps - 1) for operand in node.inputs)
    if node.op in (*_MOVES, ops.SELECT_V2, ops.CONCATENATION):
        return max(_absorbing_terms(operand, steps - 1) for operand in node.inputs)
    return math.inf
