import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import arguments, aten, example, finish, insert, replace, sizes

_READS = (aten.item.default, aten._local_scalar_dense.default)
_INTEGER_ARITHMETIC = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor,
    operator.neg: aten.neg.default,
}
_TAKE_EITHER = {
    **{op.Tensor: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)},
    **{op.Scalar: op.Tensor for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)},
}
"""For an operator whose second operand may be a number, the overload that takes a tensor there."""

Emit = Callable[..., fx.Node]


def _read_numbers(program: ExportedProgram) -> set[fx.Node]:
    """The numbers that are read from a tensor, and the integers that are computed from those."""
    found: set[fx.Node] = set()
    for node in program.graph.nodes:
        is_arithmetic = node.target in _INTEGER_ARITHMETIC and isinstance(node.meta.get("val"), torch.SymInt)
        if node.target in _READS or (is_arithmetic and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _as_tensor(emit: Emit, number: Any, read: set[fx.Node]) -> fx.Node:
    if number not in read:
        return emit(aten.scalar_tensor.default, number, dtype=torch.int64)
    if number.target not in _READS:
        return emit(_INTEGER_ARITHMETIC[number.target], *(_as_tensor(emit, part, read) for part in number.args))
    scalar = emit(aten.reshape.default, number.args[0], [])
    return scalar if example(scalar).is_floating_point() else emit(aten._to_copy.default, scalar, dtype=torch.int64)


def _select(emit: Emit, x: fx.Node, dim: int, index: fx.Node) -> fx.Node:
    return emit(aten.index.Tensor, x, [*[None] * (dim % example(x).ndim), index])


def _select_scatter(emit: Emit, x: fx.Node, new: fx.Node, dim: int, index: fx.Node) -> fx.Node:
    from_end = emit(aten.add.Tensor, index, sizes(x)[dim])
    place = emit(aten.reshape.default, emit(aten.where.self, emit(aten.lt.Scalar, index, 0), from_end, index), [1])
    row = emit(aten._to_copy.default, emit(aten.unsqueeze.default, new, dim), dtype=example(x).dtype)
    return emit(aten.index_copy.default, x, dim, place, row)


_INDEXED: dict[Any, Callable[..., fx.Node]] = {aten.select.int: _select, aten.select_scatter.default: _select_scatter}


def _on_tensors(node: fx.Node, read: set[fx.Node]) -> fx.Node | None:
    emit = partial(insert, node)
    if node.target in _INDEXED and arguments(node)[-1] in read:
        *others, index = arguments(node)
        return _INDEXED[node.target](emit, *others, _as_tensor(emit, index, read))
    if node.target in _TAKE_EITHER and node.args[1] in read and len(node.args) == 2:
        new = emit(_TAKE_EITHER[node.target], node.args[0], _as_tensor(emit, node.args[1], read), **node.kwargs)
        # A tensor may promote the result where a Python number does not.
        return new if example(new).dtype is example(node).dtype else None
    return None


@registry.register
class KeepNumbersInTensors(PassBase):
    """Use a tensor itself, where the number in it serves as an index or an operand and decides no shape.

    Before: y = select(table, 0, item(i))
    After:  y = index(table, [i])
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        read = _read_numbers(exported_program)
        users = [node for node in exported_program.graph.nodes if not read.isdisjoint(node.all_input_nodes)]
        replacements = {node: new for node in users if (new := _on_tensors(node, read))}
        replace(exported_program, replacements)
        return finish(exported_program, bool(replacements))
