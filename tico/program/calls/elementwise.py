"""Elementwise functions. All need tiles: row-major ones have hung cards in long loops.

A comparison or a logical function gives 0 and 1 in the dtype of its first operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from tico.program.calls.table import (
    KernelPath,
    declares,
    few_tiles,
    refuse_unless,
    require_dtype,
    require_tiles,
)
from tico.program.specs import FLOAT32, FLOATS, INT32, DataType, Memory, Spec, TtnnObject

NUMBERS = (*FLOATS, INT32)
INTEGERS = (INT32,)

# Functions of one tensor, and then of plain parameters: ttnn.leaky_relu(x, 0.1).
UNARY: dict[tuple[DataType, ...], str] = {
    FLOATS: """
        ceil cos elu erf exp expm1 floor gelu hardsigmoid hardswish hardtanh leaky_relu log log1p
        relu6 round rsqrt sigmoid sign silu sin softplus sqrt tanh trunc
    """,
    NUMBERS: "abs clamp logical_not neg nez relu square",
}
UNARY_NAMES = frozenset(" ".join(UNARY.values()).split())

# Functions of a tensor and a tensor or a number, which broadcast.
BINARY: dict[tuple[DataType, ...], str] = {
    FLOATS: "pow",
    NUMBERS: "add divide eq ge gt le logical_and logical_or lt maximum minimum multiply ne remainder rsub subtract",
    INTEGERS: "bitwise_and bitwise_right_shift bitwise_xor",
}

# What `specs.unary` may name, for `activations=` here and `activation=` of matmul and conv2d.
ACTIVATIONS = frozenset(["GELU", "GELU_TANH", "HARDSIGMOID", "HARDTANH", "RELU", "RELU6", "SIGMOID", "SILU", "TANH"])

OPERAND_ACTIVATIONS = ("input_tensor_a_activations", "input_tensor_b_activations")
"""The keywords of what `multiply` applies to each operand first."""

_LONG_FUNCTIONS = "cos divide elu erf exp expm1 log log1p pow remainder rsqrt sigmoid silu sin softplus sqrt tanh"
"""The vector unit takes about ten times as long over these as over plain arithmetic."""

_ELEMENTWISE: dict[str, Any] = {"elementwise": True, "out": "output_tensor", "buffer_bytes": few_tiles}
_PLAIN_BINARY = ("pow", "remainder", *BINARY[INTEGERS].split())
_BROADCAST_RANK = 4  # some versions of ttnn go further, and some are silently wrong there


def broadcast(*operands: Any) -> Spec:
    """The result of an elementwise call, in the dtype of its first tensor."""
    specs = [x for x in operands if isinstance(x, Spec)]
    require_tiles(*specs)
    shape: list[int] = []
    for sizes in zip_longest(*(reversed(x.shape) for x in specs), fillvalue=1):
        size = max(sizes)
        refuse_unless(set(sizes) <= {1, size}, "cannot broadcast these shapes")
        within_reach = len(shape) < _BROADCAST_RANK or len(set(sizes)) == 1
        refuse_unless(within_reach, f"broadcasts only in the last {_BROADCAST_RANK} dimensions")
        shape.insert(0, size)
    interleaved = all(x.memory.is_interleaved for x in specs)
    return specs[0].like(shape=shape, memory=specs[0].memory if interleaved else Memory.PICKED)


def require_activation(activation: TtnnObject | None) -> None:
    if activation is not None:
        assert activation.args
        name = activation.args[0].name
        refuse_unless(name in ACTIVATIONS, f"cannot fuse {name}")


def _require_scalars_fit(x: Spec, *operands: Any) -> None:
    for scalar in operands:
        if not x.dtype.is_float and isinstance(scalar, (int, float)):
            refuse_unless(isinstance(scalar, int), "needs an integer tensor cast before it meets a float")
            refuse_unless(-(2**31) <= scalar < 2**31, "takes no integer beyond 32 bits")


def _elementwise_path(*operands: Any, **options: Any) -> KernelPath:
    matrices = [(1, 1, *x.shape)[-2:] for x in operands if isinstance(x, Spec)]
    height, width = map(max, zip(*matrices))
    names = {(True, False): "a row", (False, True): "a column", (True, True): "one element"}
    spread = (names.get((rows < height, columns < width)) for rows, columns in matrices)
    return {f"operand {place} is {name}": name for place, name in enumerate(spread)}


def _power_path(base: Spec, exponent: Spec | float) -> KernelPath:
    if isinstance(exponent, Spec):
        return _elementwise_path(base, exponent)
    return {"whole exponent": exponent == int(exponent), "negative exponent": exponent < 0}


def _price_of(name: str) -> str:
    return name if name == "gelu" else "function" if name in _LONG_FUNCTIONS.split() else "arithmetic"


def _declare_unary(name: str, dtypes: Sequence[DataType]) -> None:
    @declares(f"ttnn.{name}", path=_elementwise_path, **_ELEMENTWISE, priced_as=_price_of(name))
    def unary(x: Spec, *parameters: float | None, **options: Any) -> Spec:
        require_dtype(dtypes, x)
        refuse_unless(name != "softplus" or x.dtype is FLOAT32, "gives 0 below -5 in any format but float32")
        _require_scalars_fit(x, *parameters, *options.values())
        return broadcast(x)


def _declare_binary(name: str, dtypes: Sequence[DataType]) -> None:
    path = _power_path if name == "pow" else _elementwise_path

    @declares(f"ttnn.{name}", path=path, **_ELEMENTWISE, priced_as=_price_of(name))
    def binary(
        a: Spec,
        b: Spec | float,
        *,
        dtype: DataType | None = None,
        activations: Sequence[TtnnObject] = (),
        input_tensor_a_activations: Sequence[TtnnObject] = (),
        input_tensor_b_activations: Sequence[TtnnObject] = (),
        rounding_mode: str | None = None,
    ) -> Spec:
        refuse_unless(isinstance(a, Spec), "needs a tensor as its first operand")
        require_dtype(dtypes, a, b)
        _require_scalars_fit(a, b)
        if isinstance(b, Spec):
            refuse_unless(a.dtype.is_float == b.dtype.is_float, "cannot mix integers and floats")
            refuse_unless(a.dtype is b.dtype or name not in _PLAIN_BINARY, "needs operands of one dtype")
        refuse_unless(dtype is None or name not in _PLAIN_BINARY, "takes no dtype")
        first = (*input_tensor_a_activations, *input_tensor_b_activations)
        refuse_unless(not first or name == "multiply", "is not known to apply activations to its operands")
        for activation in (*first, *activations):
            refuse_unless(name not in _PLAIN_BINARY, "fuses no activation")
            refuse_unless(a.dtype.is_float, "fuses activations only on floats")
            require_activation(activation)
        if name == "pow":
            refuse_unless(a.dtype is FLOAT32, "is wrong for zeros and where it overflows, in any format but float32")
            refuse_unless(isinstance(b, Spec) or b >= 0, "gives NaN for 0 to the power of a negative number")
        if name == "divide":
            refuse_unless(a.dtype.is_float or rounding_mode, "needs a rounding_mode for integers")
            is_coarse = rounding_mode and a.dtype not in (FLOAT32, INT32)
            refuse_unless(not is_coarse, "rounds the quotient to its format before it drops the fraction")
        return broadcast(a, b).like(dtype=dtype or a.dtype)


for _dtypes, _names in UNARY.items():
    for _name in _names.split():
        _declare_unary(_name, _dtypes)
for _dtypes, _names in BINARY.items():
    for _name in _names.split():
        _declare_binary(_name, _dtypes)


@declares("ttnn.atan2", elementwise=True, path=_elementwise_path)
def atan2(y: Spec, x: Spec) -> Spec:
    require_dtype(FLOATS, y, x)
    refuse_unless((y.shape, y.dtype) == (x.shape, x.dtype), "needs operands of one shape and dtype")
    return broadcast(y, x)


def misread_rows(*operands: Spec | float) -> list[Spec]:
    """`where` takes the length of a vector for its height too, and so does not repeat it down a matrix."""
    specs = [x for x in operands if isinstance(x, Spec)]
    has_height = any(x.rank > 1 and x.shape[-2] > 1 for x in specs)
    return [x for x in specs if has_height and x.rank == 1 and x.shape[0] > 1]


@declares("ttnn.where", path=_elementwise_path, **_ELEMENTWISE, priced_as="arithmetic")
def where(condition: Spec, if_true: Spec | float, if_false: Spec | float) -> Spec:
    require_dtype(NUMBERS, condition, if_true, if_false)
    dtypes = {x.dtype for x in (condition, if_true, if_false) if isinstance(x, Spec)}
    refuse_unless(len(dtypes) == 1, "needs the condition and both values in one dtype")
    _require_scalars_fit(condition, if_true, if_false)
    refuse_unless(not misread_rows(condition, if_true, if_false), "applies a vector only to the first row of a matrix")
    has_tensor = isinstance(if_true, Spec) or isinstance(if_false, Spec)
    refuse_unless(has_tensor or condition.dtype.is_float, "makes floats of two integer scalars")
    return broadcast(condition, if_true, if_false)


# Padding would take part in the exponent that a block of neighbours shares.
@declares(
    "ttnn.typecast",
    elementwise=True,
    path=_elementwise_path,
    needs_fill=lambda x, dtype: {0: 0} if dtype.is_block_float else {},
)
def typecast(x: Spec, dtype: DataType) -> Spec:
    """A float becomes an integer by truncation."""
    return broadcast(x).like(dtype=dtype)
