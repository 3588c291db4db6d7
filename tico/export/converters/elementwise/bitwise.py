"""Logical and bitwise operators. Of the latter, Circle has only XOR and the right shift."""

from tico.export.converters.elementwise.arithmetic import binary
from tico.export.converters.promotion import overloads
from tico.export.registry import Converting, converts
from tico.ir import Builder, DType, Value, ops


def _variants(name: str) -> str:
    return f"logical_{name} bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor " + (
        f"__{name}__.Tensor __{name}__.Scalar"
    )


def _shifts(name: str, method: str) -> str:
    return f"{name}.Tensor {name}.Tensor_Scalar {name}.Scalar_Tensor {method}.Tensor {method}.Scalar"


@converts(*overloads("bitwise_not logical_not"))
def invert(g: Converting, x: Value) -> Value:
    x = g.cast(x, g.result.dtype)
    return g.op(ops.LOGICAL_NOT, x) if x.dtype is DType.BOOL else g.sub(-1, x)


@binary(_variants("xor"))
def xor(g: Builder, a: Value, b: Value) -> Value:
    return g.op(ops.NOT_EQUAL if a.dtype is DType.BOOL else ops.BITWISE_XOR, a, b)


@binary(_variants("and"))
def and_(g: Builder, a: Value, b: Value) -> Value:
    if a.dtype is DType.BOOL:
        return g.op(ops.LOGICAL_AND, a, b)
    mask = b.scalar
    if mask is not None and 0 <= mask < 2 ** (8 * a.dtype.itemsize - 2) and mask & (mask + 1) == 0:
        return g.op(ops.FLOOR_MOD, a, g.add(b, 1))
    # floor((a + b) / 2) is (a & b) + ((a ^ b) >> 1). Halving first keeps the top bit.
    half_a, half_b, half_xor = (g.binary(ops.RIGHT_SHIFT, x, 1) for x in (a, b, xor(g, a, b)))
    carry = g.mul(g.binary(ops.FLOOR_MOD, a, 2), g.binary(ops.FLOOR_MOD, b, 2))
    return g.sub(g.add(g.add(half_a, half_b), carry), half_xor)


@binary(_variants("or"))
def or_(g: Builder, a: Value, b: Value) -> Value:
    if a.dtype is DType.BOOL:
        return g.op(ops.LOGICAL_OR, a, b)
    return xor(g, xor(g, a, b), and_(g, a, b))


def _within_width(g: Builder, count: Value) -> Value:
    """PyTorch shifts everything out where the count is negative or too large."""
    bits = 8 * count.dtype.itemsize
    return g.select(g.less(count, 0), bits, g.clamp(count, None, bits))


@binary(_shifts("bitwise_left_shift", "__lshift__"))
def shift_left(g: Builder, x: Value, count: Value) -> Value:
    bits = 8 * x.dtype.itemsize
    factors = g.constant([*(1 << n for n in range(bits - 1)), -(1 << bits - 1), 0], x.dtype)
    return g.mul(x, g.gather(factors, g.cast(_within_width(g, count), DType.INT32), 0))


@binary(_shifts("bitwise_right_shift", "__rshift__"))
def shift_right(g: Builder, x: Value, count: Value) -> Value:
    return g.op(ops.RIGHT_SHIFT, x, count)
