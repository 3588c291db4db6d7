"""A host fallback as a problem: the call that lowering held back, or else the nearest one that ttnn has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tico.devices.ttnn.emulator.formats import rounded
from tico.errors import TicoError
from tico.ir import Node, Op, ops
from tico.kernels import run_node
from tico.lowering.rules.pointwise.elementwise import BINARY, UNARY
from tico.program.specs import BFLOAT16, FLOAT32, INT32, Spec
from tico.program.steps import Call, DeviceTensor, HostStep
from tico.standalone.cases import Case, Problem, case_of, emulated_case, numbers_of, operator_category

Arguments = Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]
"""From an operator's operands and attributes to a function's args and kwargs."""


def _operands(*operands: Any, **attrs: Any) -> Any:
    return operands, {}


def _over_axes(x: Any, *, axes: tuple[int, ...], keep_dims: bool) -> Any:
    return (x,), {"dim": list(axes), "keepdim": keep_dims}


def _along_axis(x: Any, *, axis: int, **attrs: Any) -> Any:
    return (x,), {"dim": axis}


_REDUCTIONS = {ops.SUM: "sum", ops.MEAN: "mean", ops.REDUCE_MAX: "max", ops.REDUCE_MIN: "min"}
_NEAREST: dict[Op, tuple[str, Arguments]] = {
    **{op: (name, _operands) for op, name in UNARY.items()},
    **{op: (name, _operands) for op, (name, _) in BINARY.items()},
    **{op: (name, _over_axes) for op, name in _REDUCTIONS.items()},
    ops.FLOOR_DIV: ("floor_div", _operands),
    ops.ATAN2: ("atan2", _operands),
    ops.SELECT_V2: ("where", _operands),
    ops.ARG_MAX: ("argmax", _along_axis),
    ops.CUMSUM: ("cumsum", _along_axis),
    ops.TOPK_V2: ("topk", lambda x, k: ((x, k), {})),
    ops.TRANSPOSE: ("permute", lambda x, perm: ((x, perm), {})),
    ops.RESHAPE: ("reshape", lambda x, shape: ((x, shape), {})),
    ops.TILE: ("repeat", lambda x, multiples: ((x, multiples), {})),
    ops.CONCATENATION: ("concat", lambda *parts, axis: ((list(parts),), {"dim": axis})),
    ops.GATHER_ELEMENTS: ("gather", lambda x, index, axis: ((x, axis, index), {})),
    ops.BATCH_MATMUL: (
        "matmul",
        lambda a, b, adjoint_lhs, adjoint_rhs: ((a, b), {"transpose_a": adjoint_lhs, "transpose_b": adjoint_rhs}),
    ),
}


def fallback_problem(step: HostStep, precision: str, with_weights: bool) -> Problem:
    node: Node = step.node
    case = emulated_case(step.refused, {}, False) if step.refused else _nearest_case(node, precision, with_weights)
    category = operator_category(step.operator, node.op.infer.__module__.rpartition(".")[2])
    types = "; ".join([*(str(x.type) for x in node.inputs), *(f"{key}={item}" for key, item in node.attrs.items())])
    return Problem(
        "host fallback", "unsupported case", step.operator, category, step.reason, case, [(node.source, types)]
    )


def _nearest_case(node: Node, precision: str, with_weights: bool) -> Case:
    """For an operator with no counterpart the function is empty, and the case only holds the operands."""
    floats = FLOAT32 if precision == "fp32" else BFLOAT16
    tensors = [DeviceTensor(Spec(x.static_shape or (1,), INT32 if x.dtype.is_integer else floats)) for x in node.inputs]
    known = {tensor: x.data.tensor().reshape(tensor.shape).clone() for tensor, x in zip(tensors, node.inputs) if x.data}
    name, arguments = _NEAREST.get(node.op, ("", _operands))
    args, kwargs = arguments(*tensors, **node.attrs)
    call = Call(name and f"ttnn.{name}", args, kwargs, ())
    case = case_of(call, known, with_weights)
    if not name or node.attrs.get("activation", "NONE") != "NONE" or any(x.dtype.name == "BOOL" for x in node.inputs):
        return case
    given = numbers_of(call, case)
    operands = [
        (rounded(given[tensor], floats) if x.dtype.is_float else given[tensor])
        .to(x.dtype.to_torch())
        .reshape(x.static_shape)
        for tensor, x in zip(tensors, node.inputs)
    ]
    try:
        case.expected = [result.clone() for result in run_node(node, operands)]
    except TicoError:
        case.expected = None  # such as a division by a random zero
    return case
