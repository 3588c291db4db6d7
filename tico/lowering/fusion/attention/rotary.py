"""Rotary position embedding as Hugging Face writes it."""

from __future__ import annotations

from tico.ir import Builder, Node, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.rewrites.match import either_order, plain


@fused()
def ROTARY(x: Value, cos: Value, sin: Value) -> Type:
    """`x * cos + rotate_half(x) * sin`, for x [B, H, S, D] and tables that broadcast to it."""
    return x.type


@rewrites(ops.ADD)
def fuse_rotary(g: Builder, node: Node) -> Value | None:
    """Find the rotation of each head's two halves.

    Before: y = x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin
    After:  y = rotary(x, cos, sin)
    """
    products = [plain(term, ops.MUL, alone=True) for term in node.inputs]
    if node.output.rank != 4 or not plain(node.output, ops.ADD) or products[0] is None or products[1] is None:
        return None
    for straight, crossed in ((products[0], products[1]), (products[1], products[0])):
        for x, cos in either_order(straight):
            for rotated, sin in either_order(crossed):
                if x.shape == node.output.shape and _is_rotated(rotated, x):
                    return g.op(ROTARY, x, g.at_rank(cos, 4), g.at_rank(sin, 4))
    return None


def _is_rotated(y: Value, x: Value) -> bool:
    halves = y.made_by(ops.CONCATENATION)
    if halves is None or halves.attrs["axis"] != 3 or len(halves.inputs) != 2 or y.shape != x.shape:
        return False
    negated = halves.inputs[0].made_by(ops.NEG)
    return bool(negated and _is_half(negated.inputs[0], x, x.shape[3] // 2) and _is_half(halves.inputs[1], x, 0))


def _is_half(y: Value, x: Value, start: object) -> bool:
    part = y.made_by(ops.SLICE)
    half = {"begin": (0, 0, 0, start), "size": (*x.shape[:3], x.shape[3] // 2), "step": (1, 1, 1, 1)}
    return part is not None and part.inputs[0] is x and part.attrs == half
