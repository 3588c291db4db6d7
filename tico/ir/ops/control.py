"""Branches and loops. Their Graphs read only their own inputs and constants, and have no state."""

from collections.abc import Sequence

from tico.ir.dtypes import DType, Type
from tico.ir.graph import Graph, Value
from tico.ir.ops.declare import declared, expect, same_shape


def _alike(these: Sequence[Value], those: Sequence[Value]) -> bool:
    pairs = zip(these, those)
    return len(these) == len(those) and all(a.dtype is b.dtype and same_shape(a.shape, b.shape) for a, b in pairs)


def _expect_predicate(*values: Value) -> None:
    is_flag = len(values) == 1 and values[0].dtype is DType.BOOL and all(dim == 1 for dim in values[0].shape)
    expect(is_flag, "its condition is not one boolean")


@declared(nests=True)
def IF(predicate: Value, *operands: Value, then_branch: Graph, else_branch: Graph) -> list[Type]:
    """The outputs of one of the branches, each of which takes all the operands."""
    _expect_predicate(predicate)
    expect(_alike(then_branch.inputs, operands) and _alike(else_branch.inputs, operands), "a branch takes other types")
    expect(then_branch.outputs and _alike(then_branch.outputs, else_branch.outputs), "its branches give other types")
    return [value.type for value in then_branch.outputs]


@declared(nests=True)
def WHILE(*operands: Value, condition: Graph, body: Graph) -> list[Type]:
    """While `condition` holds, the outputs of `body` replace the first operands. Those are *carried*.

    Both Graphs take all the operands, and the results are the carried ones at the end.
    """
    _expect_predicate(*condition.outputs)
    expect(_alike(condition.inputs, operands) and _alike(body.inputs, operands), "its graphs take other types")
    carried = operands[: len(body.outputs)]
    expect(carried and _alike(body.outputs, carried), "its body changes a shape or a dtype, or carries nothing")
    return [value.type for value in carried]
