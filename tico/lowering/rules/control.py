"""Branches and loops. Each of their Graphs becomes a Program, and the host decides which runs next."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tico.ir import Graph, Value, ops
from tico.ir.digits import float32_operands
from tico.lowering.rules.integers import require_int32
from tico.lowering.select.layouts import is_mostly_padding
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.nested import Boundary
from tico.lowering.select.registry import lowers
from tico.program.calls import refuse_unless
from tico.program.specs import FLOAT32, ROW_MAJOR, TILE, Spec
from tico.program.steps import Branch, DeviceTensor, Loop, Tensor


def _keeps_nan(tt: Lowerer) -> bool:
    return not tt.formats.tested.isdisjoint(tt.node.outputs)


def _spec(tt: Lowerer, x: Value, is_wide: bool = False) -> Spec:
    """The form in which a value enters or leaves a nested Program."""
    refuse_unless(x.numel != 0, "ttnn has no empty tensors")
    dtype = FLOAT32 if x.dtype.is_float and (is_wide or _keeps_nan(tt)) else tt.formats.of(x)
    return Spec(x.static_shape or (1,), dtype, ROW_MAJOR if is_mostly_padding(x.static_shape) else TILE)


def _in_form(tt: Lowerer, x: Value, spec: Spec) -> DeviceTensor:
    require_int32(x)
    return tt.get(x, spec.layout, shape=spec.shape, dtype=spec.dtype)


def _lent(tt: Lowerer, operands: Sequence[Value], wide: Collection[int], first: int = 0) -> list[DeviceTensor]:
    return [tt.lent(_in_form(tt, x, _spec(tt, x, place in wide))) for place, x in enumerate(operands, first)]


def _stays_on_host(tt: Lowerer, x: Value) -> bool:
    """The branch that needs it then uploads it in the form that it wants, and can check it as an index."""
    host = tt.host_of(x)
    is_whole = host is not None and (host.shape, host.dtype) == (x.static_shape, str(x.dtype))
    return is_whole and (x.dtype.is_integer or not tt.held(x))


@lowers(ops.IF)
def branch(
    tt: Lowerer, predicate: Value, *operands: Value, then_branch: Graph, else_branch: Graph
) -> list[DeviceTensor]:
    wide = float32_operands(tt.node)
    given: list[Tensor] = [
        tt.on_host(x) if _stays_on_host(tt, x) else _lent(tt, [x], wide, place)[0] for place, x in enumerate(operands)
    ]
    results = [DeviceTensor(_spec(tt, x)) for x in tt.node.outputs]
    specs = [x.spec if isinstance(x, DeviceTensor) else None for x in given]
    boundary = Boundary(specs, [x.spec for x in results], _keeps_nan(tt))
    sides = [tt.lower_nested(graph, boundary, tt.node.source) for graph in (then_branch, else_branch)]
    step = Branch(tt.on_host(predicate), tuple(given), sides[0], sides[1], tuple(results), tt.source)
    tt.program.steps.append(step)
    return results


@lowers(ops.WHILE)
def loop(tt: Lowerer, *operands: Value, condition: Graph, body: Graph) -> list[DeviceTensor]:
    wide, outputs = float32_operands(tt.node), tt.node.outputs
    results = [DeviceTensor(_spec(tt, x, place in wide)) for place, x in enumerate(outputs)]
    # The loop takes these over: after no step at all, they are its results.
    carried = [tt.clone(_in_form(tt, x, result.spec)) for x, result in zip(operands, results)]
    given = (*carried, *_lent(tt, operands[len(outputs) :], wide, len(outputs)))
    specs = [x.spec for x in given]
    test = tt.lower_nested(condition, Boundary(specs), tt.node.source)
    step = tt.lower_nested(body, Boundary(specs, specs[: len(outputs)], _keeps_nan(tt)), tt.node.source)
    tt.program.steps.append(Loop(given, test, step, tuple(results), tt.source))
    return results
