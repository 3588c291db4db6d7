"""Elementwise operators. `tt.alike` keeps their operands flattened and sharded where they are."""

from __future__ import annotations

import math
from typing import Any

from tico.ir import Builder, DType, Value, ops
from tico.ir.data import literal
from tico.lowering.rules.axes import MOST_AXES, merged, runs
from tico.lowering.rules.integers import narrowed, require_int32
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.calls.elementwise import UNARY_NAMES, misread_rows
from tico.program.specs import BFLOAT16, FLOAT32, LARGEST_BFLOAT16, TILE, Spec, TtnnObject, unary
from tico.program.steps import DeviceTensor
from tico.rewrites.match import before_reshapes

_WITH_OWN_RULES = (ops.SIN, ops.COS, ops.SOFTPLUS)
UNARY = {op: name for op, name in ops.TORCH_NAMES.items() if name in UNARY_NAMES and op not in _WITH_OWN_RULES}
"""The operators of one tensor for which ttnn has a function of the same name as torch's."""

# The function, and the one that gives the same with the operands swapped.
BINARY = {
    ops.ADD: ("add", "add"),
    ops.SUB: ("subtract", "rsub"),
    ops.MUL: ("multiply", "multiply"),
    ops.DIV: ("divide", None),
    ops.FLOOR_DIV: ("divide", None),
    ops.FLOOR_MOD: ("remainder", None),
    ops.MAXIMUM: ("maximum", "maximum"),
    ops.MINIMUM: ("minimum", "minimum"),
    ops.BITWISE_XOR: ("bitwise_xor", "bitwise_xor"),
    ops.RIGHT_SHIFT: ("bitwise_right_shift", None),
    ops.EQUAL: ("eq", "eq"),
    ops.NOT_EQUAL: ("ne", "ne"),
    ops.LESS: ("lt", "gt"),
    ops.LESS_EQUAL: ("le", "ge"),
    ops.GREATER: ("gt", "lt"),
    ops.GREATER_EQUAL: ("ge", "le"),
    ops.LOGICAL_AND: ("logical_and", "logical_and"),
    ops.LOGICAL_OR: ("logical_or", "logical_or"),
}

ACTIVATIONS = {"RELU": unary("RELU"), "RELU6": unary("RELU6"), "RELU_N1_TO_1": unary("HARDTANH", -1.0, 1.0)}


def number_for(tt: Lowerer, number: float, like: Value) -> float:
    """`number` as a call's argument. A finite one stays finite, as it would in an uploaded tensor."""
    if like.dtype.is_integer:
        return int(number)
    if tt.format(like) is BFLOAT16 and LARGEST_BFLOAT16 < abs(number) < math.inf:
        return math.copysign(LARGEST_BFLOAT16, number)
    return float(number)


@lowers(*UNARY, layout=TILE, sharded=True)
def unary_function(tt: Lowerer, x: Value) -> DeviceTensor:
    return narrowed(tt, getattr(tt, UNARY[tt.node.op])(*tt.alike(x)))


@composes(ops.SIGN)
def integer_sign(g: Builder, x: Value) -> Value:
    return g.clamp(x, None if x.dtype is DType.UINT8 else -1, 1)


@lowers(ops.SOFTPLUS, layout=TILE)
def softplus(tt: Lowerer, x: Value) -> DeviceTensor:
    """In float32, whose kernel alone has the tail."""
    return tt.softplus(*tt.alike(x, dtype=FLOAT32))


@lowers(ops.GELU, layout=TILE, sharded=True)
def gelu(tt: Lowerer, x: Value, *, approximate: bool) -> DeviceTensor:
    return tt.gelu(*tt.alike(x), variant=TtnnObject(f"ttnn.GeluVariant.{'Tanh' if approximate else 'Accurate'}"))


@lowers(ops.LEAKY_RELU, layout=TILE, sharded=True)
def leaky_relu(tt: Lowerer, x: Value, *, alpha: float) -> DeviceTensor:
    return tt.leaky_relu(*tt.alike(x), float(alpha))


@lowers(*BINARY, layout=TILE, sharded=True)
def binary_function(tt: Lowerer, a: Value, b: Value, *, activation: str = "NONE") -> DeviceTensor:
    op = tt.node.op
    name, swapped = BINARY[op]
    require_int32(a, b)
    if a.scalar is not None and swapped:
        name, a, b = swapped, b, a
    options: dict[str, Any] = {} if activation == "NONE" else {"activations": [ACTIVATIONS[activation]]}
    if op is ops.FLOOR_DIV or (op is ops.DIV and a.dtype.is_integer):
        options["rounding_mode"] = "floor" if op is ops.FLOOR_DIV else "trunc"
    if op is ops.FLOOR_DIV and tt.format(a) is BFLOAT16:  # in which 1000 / 7 is 143 before the floor is taken
        return tt.tiles(tt.divide(*tt.alike(a, b, dtype=FLOAT32), **options), dtype=BFLOAT16)
    if op is ops.RIGHT_SHIFT:  # an int64 may be shifted further than an int32 can
        b = tt.g.clamp(b, None, 31)
    if b.scalar is None:
        return narrowed(tt, getattr(tt, name)(*tt.alike(a, b), **options))
    number = number_for(tt, b.scalar, a)
    if tt.result.dtype is DType.BOOL and tt.format(a) is BFLOAT16:
        # Rounded as the tensor was, so that what was equal stays equal.
        number = literal(number, DType.BFLOAT16).array().item()
    return narrowed(tt, getattr(tt, name)(*tt.alike(a), number, **options))


@lowers(ops.ATAN2, layout=TILE)
def atan2(tt: Lowerer, a: Value, b: Value) -> DeviceTensor:
    return tt.atan2(*tt.alike(*(tt.g.broadcast_to(x, tt.result.shape) for x in (a, b))))


@lowers(ops.SELECT_V2, layout=TILE)
def select(tt: Lowerer, condition: Value, a: Value, b: Value) -> DeviceTensor:
    require_int32(a, b)
    if tt.is_wide and tt.formats.of(tt.result) is BFLOAT16:  # nan_to_num's largest float32 would round to infinity
        a, b = (_within_bfloat16(tt.g, x) for x in (a, b))
    operands = tt.alike(condition, a, b, dtype=tt.format(a))
    misread = misread_rows(*(x.spec for x in operands))
    return tt.where(*(tt.tiles(x, shape=(1, *x.shape)) if x.spec in misread else x for x in operands))


def _within_bfloat16(g: Builder, x: Value) -> Value:
    is_beyond = x.scalar is not None and LARGEST_BFLOAT16 < abs(x.scalar) < math.inf
    return g.clamp(x, -LARGEST_BFLOAT16, LARGEST_BFLOAT16) if is_beyond else x


def _is_only_cast(x: Value) -> bool:
    """If another reader needs the integers, one upload and a call cost less than two uploads."""
    return all(use.op is ops.CAST or (use.op is ops.RESHAPE and _is_only_cast(use.output)) for use in x.uses)


@lowers(ops.CAST, layout=TILE)
def cast(tt: Lowerer, x: Value, *, dtype: DType) -> DeviceTensor:
    host = tt.host_of(x)
    is_converted = dtype is DType.BOOL or (dtype is DType.FLOAT32 and _is_only_cast(before_reshapes(x)))
    if host is not None and x.dtype.is_integer and is_converted:
        # As an attention mask is: the host converts it, and no call need read int32.
        spec = Spec(x.static_shape or (1,), tt.format(tt.result), TILE)
        return tt.upload(host, spec, cast="bool" if dtype is DType.BOOL else "float")
    # What comes from the host still has every digit, and an integer needs them all.
    is_exact = dtype.is_integer and x.dtype.is_float and host is not None
    (tensor,) = tt.alike(x, dtype=FLOAT32 if is_exact else None)
    if dtype is DType.BOOL:
        return tt.nez(tensor)
    return narrowed(tt, tt.tiles(tensor, dtype=BFLOAT16 if dtype is DType.BFLOAT16 else tt.format(tt.result)))


@lowers(*BINARY, ops.SELECT_V2)
def in_fewer_axes(tt: Lowerer, *operands: Value, **attrs: Any) -> Value:
    """ttnn broadcasts in the last four axes. Merge those that broadcast alike, and expand what is still beyond."""
    g, full = tt.g, tt.result.static_shape
    refuse_unless(len(full) > MOST_AXES, "there are few axes already")
    shapes = [(1,) * (len(full) - x.rank) + x.static_shape for x in operands]
    groups = runs(full, [tuple(size == 1 for size in sizes) for sizes in zip(*shapes)])
    outer = merged(full, groups[: 1 - MOST_AXES])

    def folded(x: Value, shape: tuple[int, ...]) -> Value:
        x = g.reshape(x, merged(shape, groups))
        inner = x.static_shape[len(outer) :]
        if x.numel != math.prod(inner):
            x = g.broadcast_to(x, (*outer, *inner))
        return g.reshape(x, (-1, *inner))

    return g.clone_with(tt.node, *map(folded, operands, shapes))
