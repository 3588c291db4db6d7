"""Quantised tensors. The Graph has the floats that they stand for, so every operator is decoded as for floats.

A constant is dequantised where it is first read, and an operator's result is rounded to the steps of its tensor.
"""

from typing import NamedTuple

import numpy as np

from tico.circle.flat import Bytes, Flat, Table
from tico.ir import Builder, DType, Type, Value
from tico.ir.data import Blob, BytesData
from tico.ir.ops.declare import expect
from tico.ir.quantized import dequantized, in_steps
from tico_schema.layout import ENUMS

_TYPES = ENUMS["TensorType"][1]
PACKED = {
    _TYPES["INT4"]: (DType.INT8, 4),
    _TYPES["UINT4"]: (DType.UINT8, 4),
    19: (DType.INT8, 2),  # TFLite's INT2
    20: (DType.UINT8, 4),  # TFLite's UINT4
}
"""The tensor types of less than a byte, each with the dtype that holds its numbers and with its bits."""

_BLOCKWISE = ENUMS["QuantizationDetails"][1]["BlockwiseQuantization"]
_AWAY_FROM_ZERO = 1 + 2**-20
"""ROUND takes a half to the even side, and LiteRT's kernels away from zero. This factor breaks the tie their way."""


class Steps(NamedTuple):
    """What a tensor's integers mean. The arrays have the tensor's rank."""

    scales: np.ndarray
    zeros: np.ndarray
    low: int
    high: int

    def is_like(self, other: "Steps") -> bool:
        return self.scales.size == other.scales.size == 1 and all(map(np.array_equal, self._flat(), other._flat()))

    def _flat(self) -> list[np.ndarray]:
        return [np.ravel(part) for part in self]


def bits_of(tensor: Table, dtype: DType) -> int:
    return PACKED[tensor["type"]][1] if tensor["type"] in PACKED else 8 * dtype.itemsize


def is_quantized(tensor: Table) -> bool:
    """Converters also leave a range, or an empty table, on tensors that are not."""
    table = tensor["quantization"]
    return table is not None and bool(table["scale"].size or table["details_type"])


def has_unknown_scheme(tensor: Table, flat: Flat) -> bool:
    """Circle gives the number of TFLite's blockwise quantisation to another scheme."""
    kind = tensor["quantization"]["details_type"] if tensor["quantization"] else 0
    return bool(kind) and (kind != _BLOCKWISE or flat.content[4:8] != b"TFL3")


def _numbers(flat: Flat, where: Bytes, dtype: str) -> np.ndarray:
    """A copy, so that what is checked cannot change with the file."""
    flat.spend(where.size)
    return np.frombuffer(bytes(flat.content[where.start : where.start + where.size]), dtype)


def steps_of(tensor: Table, kind: Type, flat: Flat, name: str) -> Steps:
    table, bits = tensor["quantization"], bits_of(tensor, kind.dtype)
    expect(not table["details_type"], f"{name} is quantised in blocks, and is no constant")
    scales, zeros = _numbers(flat, table["scale"], "<f4"), _numbers(flat, table["zero_point"], "<i8")
    expect(len(zeros) in (0, 1, len(scales)), f"{name} has {len(scales)} scales and {len(zeros)} zero points")
    shape: list[int] = [1] * len(kind.shape)
    if len(scales) > 1:
        # Early converters gave a bias the axis of its filter.
        axis = 0 if len(shape) == 1 else table["quantized_dimension"]
        fits = 0 <= axis < len(shape) and kind.shape[axis] == len(scales)
        expect(fits, f"{name} is {kind}, and has {len(scales)} scales for its axis {axis}")
        shape[axis] = len(scales)
    low = 0 if kind.dtype is DType.UINT8 else -(1 << (bits - 1))
    high = low + (1 << bits) - 1
    expect((np.isfinite(scales) & (scales >= 0)).all(), f"{name} has a scale that is negative or not finite")
    expect(((low <= zeros) & (zeros <= high)).all(), f"{name} has a zero point that is not from {low} to {high}")
    zeros = np.broadcast_to(zeros if len(zeros) else 0, scales.shape)
    return Steps(scales.reshape(shape), zeros.reshape(shape), low, high)


def _constant(g: Builder, numbers: np.ndarray, dtype: DType = DType.FLOAT32) -> Value:
    return g.constant(numbers.reshape(()) if numbers.size == 1 else numbers, dtype)


def _stored_bits(codes: Value, bits: int) -> int:
    return 4 if bits <= 4 and codes.dtype is DType.INT8 else 8


def from_codes(g: Builder, codes: Value, steps: Steps, bits: int) -> Value:
    """The floats of a constant or of an input."""
    if codes.data is not None and codes.numel == 1:  # an operator may need it as a number, as PADV2 does
        return g.constant((codes.data.array() - steps.zeros) * steps.scales, DType.FLOAT32)
    scales = Value.constant(BytesData(Blob(steps.scales.reshape(-1).data.cast("B")), steps.scales.shape, DType.FLOAT32))
    zeros = g.constant(steps.zeros, codes.dtype) if steps.zeros.any() else None
    return dequantized(g, codes, scales, zeros, _stored_bits(codes, bits))


def from_blocks(g: Builder, codes: Value, scales: Value, details: Table, bits: int, name: str) -> Value:
    """TFLite's blockwise weights: a scale for each run of `block_size` numbers along the last axis."""
    size, shape = details["block_size"], codes.static_shape
    expect(size > 0 and shape and shape[-1] % size == 0, f"{name} is {codes.type}, and has blocks of {size}")
    blocks = (*shape[:-1], shape[-1] // size)
    fit = scales.dtype.is_float and scales.numel * size == codes.numel
    expect(fit, f"{name} is {codes.type} in blocks of {size}, and its scales are {scales.type}")
    assert codes.data is not None and scales.data is not None
    grouped = Value.constant(codes.data.reshaped((*blocks, size)), codes.name)
    columns = Value.constant(scales.data.reshaped((*blocks, 1)), scales.name)
    return g.reshape(dequantized(g, grouped, columns, bits=_stored_bits(codes, bits)), shape)


def _counted(g: Builder, x: Value, steps: Steps, name: str) -> Value:
    expect((steps.scales >= 2.0**-126).all(), f"{name} is computed, and has a scale of 0")
    low, high = (_constant(g, bound - steps.zeros.astype(np.float64)) for bound in (steps.low, steps.high))
    return in_steps(g, g.mul(x, _constant(g, _AWAY_FROM_ZERO / steps.scales.astype(np.float64))), low, high)


def rounded(g: Builder, x: Value, steps: Steps, name: str) -> Value:
    """An operator's result, as its quantised tensor would hold it."""
    return g.mul(_counted(g, x, steps, name), _constant(g, steps.scales))


def rounded_mean(g: Builder, x: Value, steps: Steps, name: str) -> Value:
    """A pool averages the codes themselves, so its many ties go away from code 0, and not from the zero point."""
    offset = _constant(g, steps.zeros * steps.scales)
    return g.sub(rounded(g, g.add(x, offset), steps._replace(zeros=0 * steps.zeros), name), offset)


def to_codes(g: Builder, x: Value, steps: Steps, dtype: DType, name: str) -> Value:
    """The integers of an output."""
    return g.cast(g.add(_counted(g, x, steps, name), _constant(g, steps.zeros)), dtype)
