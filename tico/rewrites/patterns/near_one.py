"""Logarithms and exponentials that pass through a number near 1, where bfloat16's steps are 1/128."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.rewrites.match import plain, with_number


@rewrites(ops.LOG)
def fuse_log1p(g: Builder, node: Node) -> Value | None:
    """Keep the digits of a small x.

    Before: y = log(1 + x)    y = log(1 - x)
    After:  y = log1p(x)      y = log1p(-x)
    """
    (total,) = node.inputs
    if (x := _plus(total, 1)) is not None:
        return g.op(ops.LOG1P, x)
    return g.op(ops.LOG1P, g.op(ops.NEG, x)) if (x := _taken_from_one(total)) else None


@rewrites(ops.ADD, ops.SUB)
def fuse_expm1(g: Builder, node: Node) -> Value | None:
    """Keep the digits of a small result.

    Before: y = exp(x) - 1    y = 1 - exp(x)
    After:  y = expm1(x)      y = -expm1(x)
    """
    minuend, subtrahend = _plus(node.output, -1), _taken_from_one(node.output)
    power = minuend or subtrahend
    if power is None or (exp := power.made_by(ops.EXP)) is None:
        return None
    result = g.op(ops.EXPM1, *exp.inputs)
    return result if minuend else g.op(ops.NEG, result)


def _plus(total: Value, number: float) -> Value | None:
    """x, if `total` is `x + number`. A sum of half floats does not count, since PyTorch rounds it too."""
    for op, expected in ((ops.ADD, number), (ops.SUB, -number)):
        if (pair := with_number(total, op)) and pair[1] == expected and not total.dtype.is_half:
            return pair[0]
    return None


def _taken_from_one(total: Value) -> Value | None:
    """x, if `total` is `1 - x`."""
    if (node := plain(total, ops.SUB)) is None or total.dtype.is_half:
        return None
    one, x = node.inputs
    return x if one.scalar == 1 and x.shape == total.shape else None
