"""Operators that work on each element alone. Operands broadcast as in numpy."""

from tico.ir.dtypes import DType, Type
from tico.ir.graph import Op, Value
from tico.ir.ops.declare import Infer, broadcast_shapes, common_dtype, declare, expect, expect_activation

ELEMENTWISE: set[Op] = set()


def _elementwise(name: str, infer: Infer, *, composite: bool = False) -> Op:
    op = declare(name, infer, composite=composite)
    ELEMENTWISE.add(op)
    return op


def _number(x: Value) -> Type:
    expect(x.dtype is not DType.BOOL, "it takes numbers")
    return x.type


def _float(x: Value) -> Type:
    expect(x.dtype.is_float, "it takes floats")
    return x.type


def _binary(a: Value, b: Value) -> Type:
    _number(a)
    return Type(broadcast_shapes(a.shape, b.shape), common_dtype(a, b))


def _arithmetic(a: Value, b: Value, *, activation: str = "NONE") -> Type:
    expect_activation(activation)
    return _binary(a, b)


def _comparison(a: Value, b: Value) -> Type:
    common_dtype(a, b)
    return Type(broadcast_shapes(a.shape, b.shape), DType.BOOL)


def _logical(a: Value, b: Value) -> Type:
    expect(a.dtype is DType.BOOL, "it takes booleans")
    return _comparison(a, b)


def _bitwise(a: Value, b: Value) -> Type:
    expect(a.dtype.is_integer, "it takes integers")
    return _binary(a, b)


def _leaky_relu(x: Value, *, alpha: float) -> Type:
    return _float(x)


def _gelu(x: Value, *, approximate: bool = False) -> Type:
    return _float(x)


def _cast(x: Value, *, dtype: DType) -> Type:
    return Type(x.shape, dtype)


def _select(condition: Value, a: Value, b: Value) -> Type:
    expect(condition.dtype is DType.BOOL, "the condition is not boolean")
    return Type(broadcast_shapes(condition.shape, a.shape, b.shape), common_dtype(a, b))


ABS = _elementwise("ABS", _number)
NEG = _elementwise("NEG", _number)
SIGN = _elementwise("SIGN", _number)
SQUARE = _elementwise("SQUARE", _number)
EXP = _elementwise("EXP", _float)
LOG = _elementwise("LOG", _float)
SQRT = _elementwise("SQRT", _float)
RSQRT = _elementwise("RSQRT", _float)
SIN = _elementwise("SIN", _float)
COS = _elementwise("COS", _float)
TANH = _elementwise("TANH", _float)
LOGISTIC = _elementwise("LOGISTIC", _float)
FLOOR = _elementwise("FLOOR", _float)
CEIL = _elementwise("CEIL", _float)
ROUND = _elementwise("ROUND", _float)  # halves go to even
RELU = _elementwise("RELU", _float)
RELU6 = _elementwise("RELU6", _float)
RELU_N1_TO_1 = _elementwise("RELU_N1_TO_1", _float)
ELU = _elementwise("ELU", _float)
HARD_SWISH = _elementwise("HARD_SWISH", _float)
LEAKY_RELU = _elementwise("LEAKY_RELU", _leaky_relu)
GELU = _elementwise("GELU", _gelu)
LOGICAL_NOT = _elementwise("LOGICAL_NOT", lambda x: _logical(x, x))
CAST = _elementwise("CAST", _cast)  # floats truncate to integers; whatever is not 0 is true

SILU = _elementwise("SILU", _float, composite=True)
HARD_SIGMOID = _elementwise("HARD_SIGMOID", _float, composite=True)
SOFTPLUS = _elementwise("SOFTPLUS", _float, composite=True)  # beta 1, threshold 20
ERF = _elementwise("ERF", _float, composite=True)
EXPM1 = _elementwise("EXPM1", _float, composite=True)
LOG1P = _elementwise("LOG1P", _float, composite=True)
TRUNC = _elementwise("TRUNC", _float, composite=True)

ADD = _elementwise("ADD", _arithmetic)
SUB = _elementwise("SUB", _arithmetic)
MUL = _elementwise("MUL", _arithmetic)
DIV = _elementwise("DIV", _arithmetic)  # integers round towards zero
FLOOR_DIV = _elementwise("FLOOR_DIV", _binary)
FLOOR_MOD = _elementwise("FLOOR_MOD", _binary)  # has the divisor's sign
POW = _elementwise("POW", _binary)
MAXIMUM = _elementwise("MAXIMUM", _binary)
MINIMUM = _elementwise("MINIMUM", _binary)
ATAN2 = _elementwise("ATAN2", _binary)
BITWISE_XOR = _elementwise("BITWISE_XOR", _bitwise)
RIGHT_SHIFT = _elementwise("RIGHT_SHIFT", _bitwise)
EQUAL = _elementwise("EQUAL", _comparison)
NOT_EQUAL = _elementwise("NOT_EQUAL", _comparison)
LESS = _elementwise("LESS", _comparison)
LESS_EQUAL = _elementwise("LESS_EQUAL", _comparison)
GREATER = _elementwise("GREATER", _comparison)
GREATER_EQUAL = _elementwise("GREATER_EQUAL", _comparison)
LOGICAL_AND = _elementwise("LOGICAL_AND", _logical)
LOGICAL_OR = _elementwise("LOGICAL_OR", _logical)
SELECT_V2 = _elementwise("SELECT_V2", _select)
