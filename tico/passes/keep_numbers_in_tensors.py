import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import arguments, aten, example, finish, insert, replace, sizes

READS_NUMBER = (aten.item.default, aten._local_scalar_dense.default)
_ARITHMETIC = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor,
    operator.neg: aten.neg.default,
}
_WITH_TENSORS = {
    **{op.Tensor: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)},
    **{op.Scalar: op.Tensor for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.masked_fill)},
    aten.clamp.default: aten.clamp.Tensor,
}
"""For an operator that takes numbers, the overload that takes tensors in their places."""

Emit = Callable[..., fx.Node]


def _is_unbacked(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and bool(free_unbacked_symbols(number))


def _read_numbers(program: ExportedProgram) -> set[fx.Node]:
    """The numbers that are read from a tensor, and those that are computed from them."""
    found: set[fx.Node] = set()
    for node in program.graph.nodes:
        is_carried = node.op == "placeholder" and _is_unbacked(node.meta.get("val"))  # as a loop's counter is
        if (
            is_carried
            or node.target in READS_NUMBER
            or (node.target in _ARITHMETIC and not found.isdisjoint(node.all_input_nodes))
        ):
            found.add(node)
    return found


def _as_tensor(emit: Emit, number: Any, read: set[fx.Node]) -> fx.Node:
    dtype = torch.float32 if isinstance(example(number), float | torch.SymFloat) else torch.int64
    if number not in read or number.op == "placeholder":
        return emit(aten.scalar_tensor.default, number, dtype=dtype)
    if number.target not in READS_NUMBER:
        return emit(_ARITHMETIC[number.target], *(_as_tensor(emit, part, read) for part in number.args))
    scalar = emit(aten.reshape.default, number.args[0], [])
    return emit(aten._to_copy.default, scalar, dtype=torch.promote_types(dtype, example(scalar).dtype))


def _take(emit: Emit, x: fx.Node, dim: int, places: fx.Node) -> fx.Node:
    return emit(aten.index.Tensor, x, [*[None] * (dim % example(x).ndim), places])


def _put(emit: Emit, x: fx.Node, rows: fx.Node, dim: int, first: fx.Node) -> fx.Node:
    first = emit(aten.where.self, emit(aten.lt.Scalar, first, 0), emit(aten.add.Tensor, first, sizes(x)[dim]), first)
    places = emit(aten.add.Tensor, first, emit(aten.arange.default, sizes(rows)[dim]))
    return emit(aten.index_copy.default, x, dim, places, emit(aten._to_copy.default, rows, dtype=example(x).dtype))


def _has_known_shape(node: fx.Node) -> bool:
    return not free_unbacked_symbols(example(node).shape)


def _same_dtype(new: fx.Node, old: fx.Node) -> fx.Node | None:
    """A tensor may promote a result where a Python number does not."""
    return new if example(new).dtype is example(old).dtype else None


def _on_tensors(node: fx.Node, read: set[fx.Node]) -> fx.Node | None:
    emit = partial(insert, node)
    tensor = partial(_as_tensor, emit, read=read)
    match node.target, arguments(node) if isinstance(node.target, torch._ops.OpOverload) else None:
        case aten.select.int, [x, dim, index]:
            return _take(emit, x, dim, tensor(index))
        case aten.select_scatter.default, [x, row, dim, index]:
            return _put(emit, x, emit(aten.unsqueeze.default, row, dim), dim, tensor(index))
        case aten.slice.Tensor, [x, dim, start, _, 1] if start in read and is_concrete_int(example(node).shape[dim]):
            steps = emit(aten.arange.default, int(example(node).shape[dim]))
            return _take(emit, x, dim, emit(aten.add.Tensor, tensor(start), steps))
        case aten.slice_scatter.default, [x, rows, dim, start, _, 1] if start in read and _has_known_shape(rows):
            return _put(emit, x, rows, dim, tensor(start))
        case aten.rsub.Scalar, [x, number, 1]:
            return _same_dtype(emit(aten.sub.Tensor, tensor(number), x), node)
        case target, _ if target in _WITH_TENSORS and read.isdisjoint(node.kwargs.values()):
            args = (item if item is None or isinstance(example(item), Tensor) else tensor(item) for item in node.args)
            return _same_dtype(emit(_WITH_TENSORS[target], *args, **node.kwargs), node)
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
