"""Helpers for matching a node and its producers."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tico.ir import Node, Op, Value, ops


def plain(x: Value, *operators: Op, alone: bool = False) -> Node | None:
    """The producer of `x`, if it is one of `operators` and applies no activation."""
    node = x.made_by(*operators, alone=alone)
    return node if node is not None and node.attrs.get("activation", "NONE") == "NONE" else None


def either_order(node: Node) -> Iterator[tuple[Value, Value]]:
    a, b = node.inputs
    yield a, b
    yield b, a


def with_number(x: Value, op: Op, alone: bool = False) -> tuple[Value, float] | None:
    """(y, n) if `x` is `y op n`, or `n op y` for ADD and MUL, and has the shape of `y`."""
    node = plain(x, op, alone=alone)
    if node is None:
        return None
    orders = either_order(node) if op in (ops.ADD, ops.MUL) else [node.inputs]
    return next(((y, n.scalar) for y, n in orders if y.shape == x.shape and n.scalar is not None), None)


def scaled(x: Value, alone: bool = False) -> tuple[Value, float] | None:
    """(y, n) if `x` is `y * n`, written as a product or a quotient."""
    quotient = with_number(x, ops.DIV, alone) if x.dtype.is_float else None
    return (quotient[0], 1 / quotient[1]) if quotient and quotient[1] else with_number(x, ops.MUL, alone)


def before_reshapes(x: Value, alone: bool = False) -> Value:
    while (node := x.made_by(ops.RESHAPE, alone=alone)) is not None:
        x = node.inputs[0]
    return x


def is_about(number: float, expected: float, like: Value) -> bool:
    """Equal, but for a constant's rounding to the dtype of `like`."""
    return math.isclose(number, expected, rel_tol=1e-2 if like.dtype.is_half else 1e-5)


def is_row(x: Value, of: Value) -> bool:
    """Whether `x` has one number for each place on the last axis of `of`, and broadcasting adds no axis."""
    return 0 < x.rank <= of.rank and x.numel == x.shape[-1] == of.shape[-1]
