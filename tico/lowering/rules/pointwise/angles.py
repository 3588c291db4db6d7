"""Sine and cosine. Their kernels count an angle's half turns in 22 bits, and beyond that give any number at all."""

from __future__ import annotations

import math

import numpy as np

from tico.ir import Builder, DType, Value, ops
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import lowers
from tico.program.specs import FLOAT32, TILE
from tico.program.steps import DeviceTensor

FUNCTIONS = {ops.SIN: "ttnn.sin", ops.COS: "ttnn.cos"}

_LARGEST_ANGLE = 2.0**22
_ACCURATE_ANGLE = 2.0**15
_TURNS_PER_RADIAN = "28be60db9391054a7f09d5f47d4d377036d8a56"  # the hexadecimal digits of 1 / 2 pi
_SCALE = 2.0**64  # keeps the last of those digits, and the largest angle's products, within float32's range
_KEEP_SIZE = (ops.RESHAPE, ops.TRANSPOSE, ops.CONCATENATION, ops.BROADCAST_TO, ops.TILE, ops.SLICE, ops.CAST)


@lowers(*FUNCTIONS, layout=TILE)
def sine_or_cosine(tt: Lowerer, x: Value) -> DeviceTensor:
    name = FUNCTIONS[tt.node.op]
    if x in tt.formats.counted and _is_within_a_position(x):
        return tt.call(name, *tt.alike(x))
    was_rounded = x in tt.formats.digits.behind_a_layer and tt.formats.float is not FLOAT32
    if (tt.format(x) is FLOAT32 and (not was_rounded or x in tt.formats.tested)) or tt.host_of(x) is not None:
        reduced = tt.once(("angle", x), lambda: _without_whole_turns(tt.g, tt.g.cast(x, DType.FLOAT32)))
        tt.widen_pieces()
        return tt.call(name, tt.tiles(reduced))
    # The angle has been through bfloat16. Its neighbours are thousands of turns apart out there, so any will do.
    return tt.call(name, tt.clamp(*tt.alike(x), -_LARGEST_ANGLE, _LARGEST_ANGLE))


def _is_within_a_position(x: Value) -> bool:
    """Whether `x` is an integer times constants of at most 1, as the angles of a rotary embedding are."""
    if x.data is not None:
        return bool(np.abs(x.data.array()).max() <= 1)
    if not x.dtype.is_float:
        return True
    if (product := x.made_by(ops.MUL, ops.BATCH_MATMUL, ops.FULLY_CONNECTED)) is not None:
        is_scaling = sum(factor.data is None for factor in product.inputs) == 1
        return is_scaling and all(map(_is_within_a_position, product.inputs))
    move = x.made_by(*_KEEP_SIZE)
    return move is not None and all(map(_is_within_a_position, set(move.inputs)))


def _without_whole_turns(g: Builder, x: Value) -> Value:
    """Payne and Hanek's reduction. Both factors are cut into parts of 12 bits, whose products float32 holds exactly."""
    digits = [int(_TURNS_PER_RADIAN[at : at + 3], 16) * 16.0 ** -(at + 3) for at in range(0, len(_TURNS_PER_RADIAN), 3)]
    parts = g.constant(np.reshape(digits, (-1, 1, 1)) * _SCALE, x.dtype)
    scaled = g.mul(g.reshape(x, (-1, *x.shape[-1:]) if x.rank else (1, 1)), 1 / _SCALE)
    spread = g.mul(scaled, 2**12 + 1)
    high = g.sub(spread, g.sub(spread, scaled))
    products = (g.mul(half, parts) for half in (high, g.sub(scaled, high)))
    fractions = g.add(*(g.sub(turns, g.op(ops.FLOOR, turns)) for turns in products))
    angle = g.mul(g.reshape(g.reduce(ops.SUM, fractions, [0]), x.shape), 2 * math.pi)
    return g.select(g.less(g.op(ops.ABS, x), _ACCURATE_ANGLE), x, angle)
