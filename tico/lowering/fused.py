"""Operators that exist only between fusion and lowering, because ttnn has one kernel for each.

The CPU has none of them, so the last rule of each writes it in ordinary operators again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tico.ir import Op, Type, Value, ops


def fused(infer: Callable[..., Type | list[Type]]) -> Op:
    return Op(infer.__name__, infer)


def _activated(op: Op) -> Op:
    def infer(*operands: Value, activation: str, **attrs: Any) -> Type | list[Type]:
        return op.infer(*operands, **attrs)

    return Op(f"ACTIVATED_{op.name}", infer)


ACTIVATED = {op: _activated(op) for op in (ops.FULLY_CONNECTED, ops.CONV_2D, ops.DEPTHWISE_CONV_2D)}
"""Each with an `activation` out of ACTIVATIONS, which has more than Circle's."""

ACTIVATIONS: dict[str, tuple[Op, dict[str, Any]]] = {
    "RELU": (ops.RELU, {}),
    "RELU6": (ops.RELU6, {}),
    "GELU": (ops.GELU, {"approximate": False}),
    "GELU_TANH": (ops.GELU, {"approximate": True}),
    "SILU": (ops.SILU, {}),
    "SIGMOID": (ops.LOGISTIC, {}),
    "TANH": (ops.TANH, {}),
    "HARDSIGMOID": (ops.HARD_SIGMOID, {}),
}
"""What a matmul or a convolution can apply to its result, by the name in `ttnn.UnaryOpType`."""


@fused
def HEADS(x: Value, *, start: int, shape: tuple[int, ...]) -> Type:
    """H * D columns of `x`, which has B * S rows, from `start` on, as `shape`, which is [B, H, S, D]."""
    return Type(shape, x.dtype)


@fused
def SPLIT_HEADS(x: Value, *, heads: int, key_heads: int) -> list[Type]:
    """From [B, S, (H + 2G) * D], which is Q, K and V side by side, to [B, H, S, D] and twice [B, G, S, D]."""
    batch, length, width = x.shape
    size = width // (heads + 2 * key_heads)
    return [Type((batch, count, length, size), x.dtype) for count in (heads, key_heads, key_heads)]


@fused
def MERGE_HEADS(x: Value) -> Type:
    """From [B, H, S, D] to [B, S, H * D]."""
    batch, heads, length, size = x.shape
    return Type((batch, length, heads * size), x.dtype)


@fused
def RESIDUAL_NORM(x: Value, residual: Value, *vectors: Value, norm: Op, epsilon: float) -> Type:
    """LAYER_NORM or RMS_NORM of `x + residual`."""
    return x.type


@fused
def POSITIVE_POWER(base: Value, exponent: Value) -> Type:
    """POW, where the base is finite and not negative, and the exponent is no NaN."""
    return ops.POW.infer(base, exponent)  # type: ignore[return-value]


@fused
def ALL_REDUCE(x: Value) -> Type:
    """The sum of `x` over the chips of a mesh."""
    return x.type


@fused
def ROTARY(x: Value, cos: Value, sin: Value) -> Type:
    """`x * cos + rotate_half(x) * sin`, for x [B, H, S, D] and tables that broadcast to it."""
    return x.type


@fused
def CACHED_ATTENTION(
    x: Value, keys: Value, values: Value, position: Value, *tables: Value, heads: int, scale: float
) -> list[Type]:
    """For one token's Q, K and V side by side: its attention [1, 1, H, D], and the two states with K and V written in.

    `tables` are ROTARY's, for Q and K. Nothing else reads the states' old values.
    """
    return [Type((1, 1, heads, keys.shape[3]), x.dtype), keys.type, values.type]
