from functools import partial

import torch
import torch.nn.functional as F

from tests.program.witness.rows import T, row
from tico.program.calls.elementwise import ACTIVATIONS, BINARY, UNARY
from tico.program.specs import BFLOAT8_B, BFLOAT16, FLOAT32, INT32, UINT16, UINT32, TtnnObject, unary

SHAPE = (2, 5, 40)
BIG = 2**25  # float32 cannot count this far

DOMAINS = {
    **dict.fromkeys(["log", "log1p", "rsqrt", "sqrt", "pow"], (0.25, 4)),
    **dict.fromkeys(["relu6", "hardsigmoid", "hardswish", "round", "floor", "ceil", "trunc"], (-8, 8)),
}
INTEGER_DOMAINS = {
    **dict.fromkeys(["multiply", "square"], (-20000, 20000)),
    "bitwise_right_shift": (0, 15),
    **dict.fromkeys(["eq", "ne", "ge", "le"], (BIG, BIG + 2)),
    **dict.fromkeys(["nez", "logical_not", "logical_and", "logical_or"], (-1, 1)),
}
PARAMETERS = {"clamp": (-1, 1), "leaky_relu": (0.2,)}
OPTIONS = {"elu": {"alpha": 0.5}, "hardtanh": {"min_val": -0.5, "max_val": 1.5}}
OPTIONS["softplus"] = {"beta": 2.0, "threshold": 20.0}


def operand(name, dtype, shape=SHAPE):
    low, high = DOMAINS.get(name, (-2, 2)) if dtype.is_float else INTEGER_DOMAINS.get(name, (-BIG, BIG))
    return T(shape, dtype, low=low, high=high)


def each(table):
    for dtypes, names in table.items():
        for name in names.split():
            tried = [FLOAT32] if name in ("softplus", "pow") else [BFLOAT16, FLOAT32, INT32]
            yield from ((name, dtype) for dtype in tried if dtype in dtypes)


def with_number(function, a, number):
    return function(a, torch.tensor(number))


def binary_rows(name, dtype):
    a, b = operand(name, dtype), operand(name, dtype, SHAPE[-1:])
    scalar = 1.5 if dtype.is_float else 3
    options = {"rounding_mode": "floor"} if (name, dtype) == ("divide", INT32) else {}
    yield row(name, a, b, **options)
    reference = partial(with_number, getattr(torch, name)) if name.startswith("logical") else None
    yield row(name, a, scalar, reference=reference, **options)


FUSED = {
    "GELU": F.gelu,
    "GELU_TANH": lambda x: F.gelu(x, approximate="tanh"),
    "HARDSIGMOID": F.hardsigmoid,
    "HARDTANH": F.hardtanh,
    "RELU": F.relu,
    "RELU6": F.relu6,
    "SIGMOID": torch.sigmoid,
    "SILU": F.silu,
    "TANH": torch.tanh,
}


def fused_row(name):
    parameters = (-0.5, 1.5) if name == "HARDTANH" else ()

    def reference(a, b, **_):
        return FUSED[name](a + b, *parameters)

    return row("add", T(SHAPE), T(SHAPE), activations=[unary(name, *parameters)], reference=reference)


def cast_row(source, target):
    x = T(SHAPE, source, low=0 if UINT32 in (source, target) or source is UINT16 else -100, high=100)
    return row("typecast", x, target, reference=lambda x, dtype: x if dtype.is_float else x.long())


def where_reference(condition, if_true, if_false):
    return torch.where(condition != 0, if_true, if_false)


MASK = T(SHAPE, INT32, low=0, high=1)
INTEGER = T(SHAPE, INT32, low=-BIG, high=BIG)

ROWS = [
    *(
        row(name, operand(name, dtype), *PARAMETERS.get(name, ()), **OPTIONS.get(name, {}))
        for name, dtype in each(UNARY)
    ),
    *(made for name, dtype in each(BINARY) for made in binary_rows(name, dtype)),
    *map(fused_row, sorted(ACTIVATIONS)),
    row(
        "multiply",
        T(SHAPE),
        T(SHAPE),
        input_tensor_a_activations=[unary("SIGMOID")],
        input_tensor_b_activations=[unary("TANH")],
        reference=lambda a, b, **_: a.sigmoid() * b.tanh(),
    ),
    row("gelu", T(SHAPE), variant=TtnnObject("ttnn.GeluVariant.Tanh"), reference=lambda x, **_: FUSED["GELU_TANH"](x)),
    *(row("atan2", T(SHAPE, dtype), T(SHAPE, dtype)) for dtype in (BFLOAT16, FLOAT32)),
    row("clamp", T(SHAPE), min=0.5),
    row("divide", INTEGER, T(SHAPE, INT32, low=1, high=99), rounding_mode="trunc"),
    row("divide", T(SHAPE, FLOAT32), T(SHAPE, FLOAT32, low=1), rounding_mode="floor"),
    row("add", T((2, 1, 1, 40)), T((1, 3, 5, 1))),
    row("add", T((40,)), T((3, 5, 1))),
    row("add", T(()), T(())),
    row("add", T((2, 2, 3, 1, 5, 8)), T((2, 2, 1, 2, 5, 8))),
    row("add", T(SHAPE), T(SHAPE, FLOAT32)),
    row("add", T(SHAPE, BFLOAT8_B), T(SHAPE), dtype=BFLOAT16),
    row("gt", INTEGER, INTEGER, dtype=BFLOAT16),
    row("where", MASK, INTEGER, INTEGER, reference=where_reference),
    row("where", MASK, INTEGER, 7, reference=where_reference),
    row("where", T((2, 1, 40), low=0, high=0), T(SHAPE), T((5, 1)), reference=where_reference),
    row("where", T(SHAPE, FLOAT32), 0.5, T(SHAPE, FLOAT32), reference=where_reference),
    row("where", T(SHAPE), 0.5, -1.0, reference=where_reference),
    *(cast_row(a, b) for a in (BFLOAT16, FLOAT32, INT32, UINT32) for b in (BFLOAT16, FLOAT32, INT32, UINT32)),
    cast_row(UINT16, INT32),
    cast_row(BFLOAT8_B, BFLOAT16),
    row("typecast", T(SHAPE, low=1), BFLOAT8_B, reference=lambda x, dtype: x),
]
