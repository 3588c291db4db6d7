"""Quantised numbers in a Graph.

A quantised weight is integer codes behind a DEQUANTIZE, and whatever else its scheme needs in ordinary operators:

    by channel   w = dequantize(codes[O, I], scales[O, 1])
    by group     w = reshape((dequantize(codes[O, G, 32]) - dequantize(zeros[O, G, 1])) * scales[O, G, 1], [O, I])

The second form keeps half-float scales after the flatbuffer, and LiteRT runs it, which it would not with blockwise
quantisation. A quantised activation is a float that has been rounded to its steps, and needs no operator of its own.
"""

from __future__ import annotations

import numpy as np

from tico.ir import ops
from tico.ir.builder import Builder, Operand
from tico.ir.dims import is_static
from tico.ir.dtypes import DType
from tico.ir.graph import Graph, Node, Value

TOPIC = "quantize"
"""In a Model's settings, it says that the weights are rounded from those of the module."""
BITS = {"int8": 8, "int4": 4}

_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def _one_number(x: Value | None) -> int | None:
    """The integer that all of a constant is, if there is one. A tensor that is left out is 0."""
    if x is None or x.data is None or not x.numel:
        return None if x else 0
    numbers = x.data.array()
    return int(numbers.flat[0]) if x.dtype.is_integer and (numbers == numbers.flat[0]).all() else None


def _fit_circle(scales: Value, bits: int) -> bool:
    """Whether a quantised tensor of Circle's can hold the scales. Each then takes 12 bytes, too many for 4 bits."""
    if scales.data is None or sum(count != 1 for count in scales.shape) > 1 or (bits == 4 and scales.dtype.is_half):
        return False
    numbers = scales.data.array().astype(np.float32)
    return bool((np.isfinite(numbers) & (numbers >= _SMALLEST_SCALE)).all())


def as_floats(g: Builder, codes: Value, bits: int = 8) -> Value:
    """Integers in float32. Constant bytes stay stored as they are."""
    if codes.data is None or codes.dtype not in (DType.INT8, DType.UINT8):
        return g.cast(codes, DType.FLOAT32)
    return g.op(ops.DEQUANTIZE, codes, g.constant(np.ones((1,) * codes.rank), DType.FLOAT32), bits=bits)


def dequantized(g: Builder, codes: Value, scales: Value, zeros: Value | None = None, bits: int = 8) -> Value:
    """`(codes - zeros) * scales` in float32. All have one rank. With 4 `bits`, integer zeros are from -8 to 7 too."""
    is_stored = codes.data is not None and codes.dtype in (DType.INT8, DType.UINT8)
    if is_stored and _fit_circle(scales, bits):
        assert scales.data
        limits, zero = np.iinfo(codes.dtype.storage), _one_number(zeros)
        # XNNPACK fails on a zero point beside scales by channel.
        if zero == 0 or (zero is not None and scales.numel == 1 and limits.min <= zero <= limits.max):
            wide = scales if scales.dtype is DType.FLOAT32 else g.constant(scales.data.array(), DType.FLOAT32)
            return g.op(ops.DEQUANTIZE, codes, wide, zero_point=zero, bits=bits)
    numbers = as_floats(g, codes, bits)
    if zeros is not None and zeros.scalar != 0:
        is_alike = is_stored and zeros.dtype is codes.dtype
        numbers = g.sub(numbers, as_floats(g, zeros, bits) if is_alike else g.cast(zeros, DType.FLOAT32))
    return g.mul(numbers, g.cast(scales, DType.FLOAT32))


def looked_up(g: Builder, codes: Value, table: Value, bits: int = 8) -> Value:
    """The numbers of a format that Circle lacks, such as fp8. `table` has one for each code, from the lowest."""
    places = as_floats(g, codes, bits)
    if codes.dtype is DType.INT8:
        places = g.add(places, 1 << (bits - 1))
    return g.gather(table, g.cast(places, DType.INT32), 0)


def in_steps(g: Builder, scaled: Value, low: Operand, high: Operand) -> Value:
    """A quantised activation less its zero point, from `x / scale`."""
    return g.clamp(g.op(ops.ROUND, scaled), low, high)


def quantized_weights(graph: Graph) -> dict[Value, Node]:
    """The values that depend on stored codes and on no input, each with its largest DEQUANTIZE."""
    found: dict[Value, Node] = {}
    if not any(node.op is ops.DEQUANTIZE for node in graph.nodes):
        return found
    fixed: set[Value] = set()
    for node in graph.nodes:
        is_fixed = node.inputs and all(x.data is not None or x in fixed for x in node.inputs)
        if is_fixed and is_static(tuple(node.attrs.values())):
            fixed.update(node.outputs)
            sources = [node] if node.op is ops.DEQUANTIZE else [found[x] for x in node.inputs if x in found]
            if sources:
                found.update(dict.fromkeys(node.outputs, max(sources, key=lambda source: source.output.nbytes)))
    return found


def comes_from_codes(x: Value, steps: int = 5) -> bool:
    """For rewrites, which see no Graph: whether a DEQUANTIZE lies a few steps before `x`."""
    if x.node is None or not steps:
        return False
    return x.node.op is ops.DEQUANTIZE or any(comes_from_codes(y, steps - 1) for y in x.node.inputs[:2])
