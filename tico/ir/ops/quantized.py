"""Constants that are stored as small integers. `tico.ir.quantized` builds every other form from this operator."""

from tico.ir.dtypes import DType, Type
from tico.ir.graph import Value
from tico.ir.ops.declare import builtin, expect


@builtin
def DEQUANTIZE(codes: Value, scales: Value, *, zero_point: int = 0, bits: int = 8) -> Type:
    """`(codes - zero_point) * scales` of constants. There is one scale, or one for each place on one axis.

    With 4 `bits` the codes are from -8 to 7, and a file holds two in a byte. Export never folds this operator.
    """
    expect(codes.data is not None and scales.data is not None, "it takes constants")
    expect(codes.dtype is DType.INT8 or (codes.dtype is DType.UINT8 and bits == 8), "the codes are int8 or uint8")
    expect(bits in (4, 8) and scales.dtype is DType.FLOAT32, "it takes 4 or 8 bits, and scales in float32")
    varying = [axis for axis, count in enumerate(scales.shape) if count != 1]
    fit = scales.rank == codes.rank and all(scales.shape[axis] == codes.shape[axis] for axis in varying)
    expect(fit and len(varying) <= 1, "the scales do not fit")
    return Type(codes.shape, DType.FLOAT32)
