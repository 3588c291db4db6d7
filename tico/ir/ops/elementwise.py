"""Operators that work on each element alone. Operands broadcast as in numpy.

A row that names its torch function needs no kernel of its own, and a `_function` row no converter either.
"""

from tico.ir.dtypes import DType, Type
from tico.ir.graph import Op, Value
from tico.ir.ops.declare import Infer, broadcast_shapes, common_dtype, declare, expect, expect_activation

ELEMENTWISE: set[Op] = set()
TORCH_NAMES: dict[Op, str] = {}
"""The function of `torch`, or else of `torch.nn.functional`, that computes an operator from its operands alone."""
ATEN_FUNCTIONS: dict[str, Op] = {}
"""ATen's functions of one tensor that convert to one operator, after a cast to the result's dtype."""


def _elementwise(name: str, infer: Infer, torch_name: str | None = None, **traits: bool) -> Op:
    op = declare(name, infer, **traits)
    ELEMENTWISE.add(op)
    if torch_name:
        TORCH_NAMES[op] = torch_name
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


def _function(name: str, torch_name: str, infer: Infer = _float, **traits: bool) -> Op:
    ATEN_FUNCTIONS[torch_name] = _elementwise(name, infer, torch_name, **traits)
    return ATEN_FUNCTIONS[torch_name]


ABS = _elementwise("ABS", _number, "abs", may_overflow=True)
NEG = _function("NEG", "neg", _number, may_overflow=True)
SIGN = _elementwise("SIGN", _number, "sign")
SQUARE = _elementwise("SQUARE", _number, "square", may_overflow=True)
EXP = _function("EXP", "exp")
LOG = _function("LOG", "log")
SQRT = _function("SQRT", "sqrt")
RSQRT = _function("RSQRT", "rsqrt")
SIN = _function("SIN", "sin")
COS = _function("COS", "cos")
TANH = _function("TANH", "tanh")
LOGISTIC = _function("LOGISTIC", "sigmoid")
FLOOR = _elementwise("FLOOR", _float, "floor")
CEIL = _elementwise("CEIL", _float, "ceil")
ROUND = _elementwise("ROUND", _float, "round")  # halves go to even
RELU = _elementwise("RELU", _float, "relu")
RELU6 = _elementwise("RELU6", _float, "relu6")
RELU_N1_TO_1 = _elementwise("RELU_N1_TO_1", _float, "hardtanh")
ELU = _elementwise("ELU", _float, "elu")
HARD_SWISH = _function("HARD_SWISH", "hardswish")
LEAKY_RELU = _elementwise("LEAKY_RELU", _leaky_relu)
GELU = _elementwise("GELU", _gelu)
LOGICAL_NOT = _elementwise("LOGICAL_NOT", lambda x: _logical(x, x), "logical_not")
CAST = _elementwise("CAST", _cast)  # floats truncate to integers; whatever is not 0 is true

SILU = _function("SILU", "silu", composite=True)
HARD_SIGMOID = _function("HARD_SIGMOID", "hardsigmoid", composite=True)
SOFTPLUS = _elementwise("SOFTPLUS", _float, "softplus", composite=True)  # beta 1, threshold 20
ERF = _function("ERF", "erf", composite=True)
EXPM1 = _function("EXPM1", "expm1", composite=True)
LOG1P = _function("LOG1P", "log1p", composite=True)
TRUNC = _elementwise("TRUNC", _float, "trunc", composite=True)

ADD = _elementwise("ADD", _arithmetic, may_overflow=True)
SUB = _elementwise("SUB", _arithmetic, may_overflow=True)
MUL = _elementwise("MUL", _arithmetic, may_overflow=True)
DIV = _elementwise("DIV", _arithmetic, may_overflow=True)  # integers round towards zero
FLOOR_DIV = _elementwise("FLOOR_DIV", _binary, "floor_divide", may_overflow=True)
FLOOR_MOD = _elementwise("FLOOR_MOD", _binary, "remainder")  # has the divisor's sign
POW = _elementwise("POW", _binary, may_overflow=True)
MAXIMUM = _elementwise("MAXIMUM", _binary, "maximum")
MINIMUM = _elementwise("MINIMUM", _binary, "minimum")
ATAN2 = _elementwise("ATAN2", _binary, "atan2")
BITWISE_XOR = _elementwise("BITWISE_XOR", _bitwise, "bitwise_xor")
RIGHT_SHIFT = _elementwise("RIGHT_SHIFT", _bitwise, "bitwise_right_shift")
EQUAL = _elementwise("EQUAL", _comparison, "eq")
NOT_EQUAL = _elementwise("NOT_EQUAL", _comparison, "ne")
LESS = _elementwise("LESS", _comparison, "lt")
LESS_EQUAL = _elementwise("LESS_EQUAL", _comparison, "le")
GREATER = _elementwise("GREATER", _comparison, "gt")
GREATER_EQUAL = _elementwise("GREATER_EQUAL", _comparison, "ge")
LOGICAL_AND = _elementwise("LOGICAL_AND", _logical, "logical_and")
LOGICAL_OR = _elementwise("LOGICAL_OR", _logical, "logical_or")
SELECT_V2 = _elementwise("SELECT_V2", _select, "where")
