"""Quantising and dequantising in Graph operators. Each scheme is `(codes - zeros) * scales` over a tensor's blocks."""

from collections.abc import Sequence

import torch

from tico.export.registry import require
from tico.ir import Builder, Data, Dim, DType, Value, ops
from tico.ir.dims import is_static
from tico.ir.quantized import dequantized, in_steps
from tico.rewrites.constants.folding import FoldingBuilder, recipes

_MOST_STEPS = 16
_STORAGES = (
    (-8, 7, DType.INT8, 4, 0),
    (0, 15, DType.INT8, 4, 8),
    (-128, 127, DType.INT8, 8, 0),
    (0, 255, DType.UINT8, 8, 0),
)
"""The narrowest first: the lowest and the highest code, the dtype and the bits, and what is subtracted to fit."""


def _recipe(x: Value, steps: int) -> Data | None:
    if x.data is not None or x.node is None or not steps or not is_static(x.shape):
        return x.data
    operands = []
    for operand in x.node.inputs:
        if (data := _recipe(operand, steps - 1)) is None:
            return None
        operands.append(data)
    made = recipes(x.node, operands) if is_static(tuple(x.node.attrs.values())) else []
    return made[x.node.outputs.index(x)] if made else None


def _name(x: Value) -> str:
    return _name(x.node.inputs[0]) if x.node and x.node.inputs else x.name


def as_constant(x: Value) -> Value | None:
    """`x` if it depends on no input, as a weight that the model quantises in every call does. It is computed later."""
    data = _recipe(x, _MOST_STEPS)
    return Value.constant(data, _name(x)) if data else None


def in_blocks(shape: Sequence[Dim], block: Sequence[Dim]) -> tuple[tuple[Dim, ...], tuple[Dim, ...]]:
    """A shape for the codes and one for their scales, in which the scales broadcast over their blocks."""
    codes: list[Dim] = []
    scales: list[Dim] = []
    for size, length in zip(shape, block, strict=True):
        if length in (size, 1):
            codes, scales = [*codes, size], [*scales, 1 if length == size else size]
        else:
            require(isinstance(size, int) and size % length == 0, f"blocks of {length} do not divide a size of {size}")
            codes, scales = [*codes, size // length, length], [*scales, size // length, 1]
    return tuple(codes), tuple(scales)


def _floats(g: Builder, x: Value) -> Value:
    """Codes and zero points that a quantising operator has just made are whole floats before their cast."""
    cast = x.made_by(ops.CAST)
    is_whole = cast and cast.inputs[0].dtype is DType.FLOAT32 and any(w in cast.source.op for w in ("quant", "qparams"))
    return cast.inputs[0] if cast and is_whole and x.dtype.is_integer else g.cast(x, DType.FLOAT32)


def _shaped(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return g.reshape(x, () if x.numel == 1 else shape)


def quantize(
    g: Builder, x: Value, scales: Value, zeros: Value | None, block: Sequence[Dim], low: int, high: int
) -> Value:
    """The codes, in float32. As in PyTorch, `x` is multiplied by the scale's reciprocal, in their common dtype."""
    blocks, shape = in_blocks(x.shape, block)
    known = FoldingBuilder(g.source)
    known.nodes = g.nodes
    dtype = x.dtype if x.dtype is scales.dtype else DType.FLOAT32
    scales = as_constant(scales) or g.cast(scales, dtype)
    inverse = known.cast(known.div(1, _shaped(known, scales, shape)), dtype)
    scaled = g.cast(g.mul(g.cast(g.reshape(x, blocks), dtype), inverse), DType.FLOAT32)
    zero = 0 if zeros is None else (as_constant(zeros) or zeros).scalar
    if zero is not None:
        return g.reshape(g.add(in_steps(g, scaled, low - zero, high - zero), zero), x.shape)
    assert zeros is not None
    return g.reshape(g.clamp(g.add(g.op(ops.ROUND, scaled), _shaped(g, _floats(g, zeros), shape)), low, high), x.shape)


def _stored(g: Builder, codes: Value, scales: Value, zeros: Value | None) -> Value | None:
    """A weight in the fewest bits that hold its codes, if those are 8 or fewer. All operands are constants."""
    assert codes.data
    offsets = zeros.data.tensor().double() if zeros and zeros.data else torch.zeros(1, device="cpu")
    are_whole = bool((offsets == offsets.round()).all())
    bounds = [float(bound) for x in (codes.data.tensor(), offsets)[: 1 + are_whole] for bound in x.aminmax()]
    for low, high, dtype, bits, shift in _STORAGES:
        if low <= min(bounds) and max(bounds) <= high:
            lazy = FoldingBuilder(g.source)

            def narrow(x: Value, dtype: DType = dtype, shift: int = shift, lazy: Builder = lazy) -> Value:
                return lazy.sub(lazy.cast(x, dtype), shift) if shift else lazy.cast(x, dtype)

            if are_whole and (offsets == shift).all():
                zeros = None
            else:
                zeros = zeros or g.constant(torch.zeros((1,) * codes.rank, device="cpu").numpy(), dtype)
                zeros = narrow(zeros, dtype if are_whole else DType.FLOAT32)
            scales = lazy.cast(scales, DType.FLOAT32) if scales.dtype is DType.FLOAT64 else scales
            return dequantized(g, narrow(codes), scales, zeros, bits)
    return None


def _reshaped(x: Value, shape: Sequence[Dim]) -> Value:
    assert x.data
    sizes = (1,) * len(shape) if x.numel == 1 else tuple(map(int, shape))
    return Value.constant(x.data.reshaped(sizes), x.name)


def dequantize(g: Builder, codes: Value, scales: Value, zeros: Value | None, block: Sequence[Dim]) -> Value:
    """In float32. Constant codes of a matrix stay in the file as they are."""
    blocks, shape = in_blocks(codes.shape, block)
    known = [as_constant(x) for x in (scales, zeros, codes) if x is not None] if codes.rank > 1 and codes.numel else []
    if known and all(known):
        *parameters, numbers = (x for x in known if x is not None)
        if not numbers.dtype.is_integer:  # fake quantisation keeps its codes as floats
            numbers = FoldingBuilder(g.source).cast(numbers, DType.INT32)
        factors, offsets = [*(_reshaped(x, shape) for x in parameters), None][:2]
        assert factors is not None
        if weight := _stored(g, _reshaped(numbers, blocks), factors, offsets):
            return g.reshape(weight, codes.shape)
    steps, zero = _floats(g, codes), 0 if zeros is None else (as_constant(zeros) or zeros).scalar
    if (added := steps.made_by(ops.ADD)) and zero is not None and added.inputs[1].scalar == zero:
        steps, zeros = added.inputs[0], None
    steps = g.reshape(steps, blocks)
    steps = steps if zeros is None else g.sub(steps, _shaped(g, _floats(g, zeros), shape))
    return g.reshape(g.mul(steps, _shaped(g, g.cast(scales, DType.FLOAT32), shape)), codes.shape)
