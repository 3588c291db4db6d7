from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import arguments, aten, calls, example, finish, insert, replace, sizes
from tico.support.arguments import as_tuple


def _operators(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


_RESHAPES = _operators("view reshape _unsafe_view")
_KEEP_ROWS_APART = _operators(
    "_to_copy copy alias full_like where floor_divide linear addmm mm bmm matmul embedding layer_norm rms_norm "
    "native_layer_norm unsqueeze squeeze permute select slice cat sum mean amax amin max min argmax argmin any all "
    "linalg_vector_norm zeros_like ones_like split split_with_sizes chunk"
)
"""If the picked axis comes through one of these with its size, no row has been mixed with another."""
_ALONG_AXES = _operators("softmax _softmax log_softmax _log_softmax cumsum flip")
"""These keep the shape, and mix elements along the axes that their second argument names."""
_MAY_FAIL = {aten.embedding: 0, aten.div: 1, aten.floor_divide: 1, aten.remainder: 1, aten.fmod: 1}
"""Operators that fail on some integers as second operand, and an integer that is safe there."""
_TOTALS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)

Emit = Callable[..., fx.Node]


class _Picked(NamedTuple):
    """A tensor with a row for each true element of a mask."""

    mask: fx.Node
    axis: int


def _first_of_equals(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the first one that computes the same. `x[x < 0] = -x[x < 0]` computes its mask twice."""
    firsts: dict[fx.Node, fx.Node] = {}
    seen: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        operands = fx.map_arg((node.args, node.kwargs), firsts.__getitem__)
        firsts[node] = seen.setdefault((node.op, node.target, repr(operands)), node)
    return firsts


def _lone_mask(indices: Any) -> _Picked | None:
    given = [(index, axis) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or (mask := example(given[0][0])).dtype is not torch.bool:
        return None
    return _Picked(*given[0]) if mask.ndim and not free_unbacked_symbols(mask.shape) else None


def _picked_axis(node: fx.Node) -> int | None:
    """The one axis of a result whose size is a count of true elements."""
    fake = next(iter(as_tuple(node.meta.get("val"))), None)
    shape = fake.shape if isinstance(fake, Tensor) else ()
    axes = [axis for axis, size in enumerate(shape) if free_unbacked_symbols(size)]
    return axes[0] if len(axes) == 1 and shape[axes[0]].node.expr.is_Symbol else None  # type: ignore[attr-defined]


def _count(node: fx.Node) -> str:
    """As text, since comparing sizes would constrain them."""
    return str(as_tuple(example(node))[0].shape[_picked_axis(node)])


def _keeps_rows_apart(node: fx.Node, axis: int, operands: dict[fx.Node, _Picked]) -> bool:
    packet, others = getattr(node.target, "overloadpacket", None), set(node.all_input_nodes) - operands.keys()
    if _count(node) not in map(_count, operands):
        return False
    if packet in _RESHAPES:
        (x, picked), *_ = operands.items()
        return axis == picked.axis == 0 and not any(free_unbacked_symbols(n) for n in example(x).shape[1:])
    if any(free_unbacked_symbols(getattr(example(other), "shape", example(other))) for other in others):
        return False
    if packet is aten.index:  # as in table[ids[mask]]
        return list(operands) == arguments(node)[1] and example(next(iter(operands))).dtype is torch.int64
    if packet in _ALONG_AXES:
        return all(dim % example(node).ndim != axis for dim in as_tuple(arguments(node)[1]))
    return (
        node.target is getitem or packet in _KEEP_ROWS_APART or torch.Tag.pointwise in getattr(node.target, "tags", ())
    )


def _flat(emit: Emit, x: fx.Node, picked: _Picked) -> fx.Node:
    """With the axes that the mask covers as one."""
    shape = sizes(x)
    return emit(aten.reshape.default, x, [*shape[: picked.axis], -1, *shape[picked.axis + example(picked.mask).ndim :]])


def _where(emit: Emit, picked: _Picked, rows: fx.Node, other: fx.Node | int) -> fx.Node:
    mask = emit(aten.reshape.default, picked.mask, [-1, *[1] * (example(rows).ndim - 1 - picked.axis)])
    if isinstance(other, int):
        other = emit(aten.scalar_tensor.default, other, dtype=example(rows).dtype)
    return emit(aten.where.self, mask, rows, other)


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.firsts = _first_of_equals(graph)
        self.picked: dict[fx.Node, _Picked] = {}
        self._whole: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            if (axis := _picked_axis(node)) is not None and (mask := self._mask_behind(node, axis)):
                self.picked[node] = _Picked(self.firsts[mask], axis)

    def _mask_behind(self, node: fx.Node, axis: int) -> fx.Node | None:
        operands = {operand: self.picked[operand] for operand in node.all_input_nodes if operand in self.picked}
        if node.target is aten.index.Tensor and not operands:
            return (source := _lone_mask(node.args[1])) and source.mask  # type: ignore[return-value]
        masks = {picked.mask for picked in operands.values()}
        return masks.pop() if len(masks) == 1 and _keeps_rows_apart(node, axis, operands) else None

    def whole(self, node: Any) -> Any:
        """What `node` would be if its mask were all true."""
        if node not in self.picked:
            return node
        if node not in self._whole:
            self._whole[node] = self._for_all_rows(node)
        return self._whole[node]

    def _for_all_rows(self, node: Any) -> fx.Node:
        emit, packet = partial(insert, node), getattr(node.target, "overloadpacket", None)
        args: Any = fx.map_arg(node.args, self.whole)
        if packet is aten.index and node.args[1][0] in self.picked:
            return emit(node.target, args[0], [_where(emit, self.picked[node.args[1][0]], args[1][0], 0)])
        if packet is aten.index:
            return _flat(emit, args[0], self.picked[node])
        if packet in _RESHAPES:
            return emit(aten.reshape.default, args[0], [sizes(args[0])[0], *args[1][1:]])
        if packet in _MAY_FAIL and node.args[1] in self.picked and not example(args[1]).is_floating_point():
            args = (args[0], _where(emit, self.picked[node.args[1]], args[1], _MAY_FAIL[packet]), *args[2:])
        return emit(node.target, *args, **{name: self.whole(item) for name, item in node.kwargs.items()})

    def put(self, node: fx.Node) -> fx.Node | None:
        emit, (x, indices, values, accumulate) = partial(insert, node), arguments(node)
        target, picked = _lone_mask(indices), self.picked.get(values)
        if target is None or picked is None or self.firsts[target.mask] is not picked.mask:
            return None
        after = example(x).ndim - target.axis - example(target.mask).ndim
        if example(values).ndim - 1 - picked.axis != after:
            return None
        old, new = _flat(emit, x, target), emit(aten._to_copy.default, self.whole(values), dtype=example(x).dtype)
        new = emit(aten.add.Tensor, old, new) if accumulate else new
        return emit(aten.reshape.default, _where(emit, picked, new, old), sizes(x))

    def total(self, node: fx.Node) -> fx.Node | None:
        emit, (x, *rest) = partial(insert, node), arguments(node)
        if x not in self.picked or free_unbacked_symbols(example(node).shape):
            return None
        dims, keepdim = rest[:2] if len(rest) > 1 else (None, False)
        rows, dtype = self.whole(x), example(node).dtype
        if node.target in _TOTALS[:2]:
            return emit(aten.sum.dim_IntList, _where(emit, self.picked[x], rows, 0), dims, keepdim, dtype=dtype)
        ones, wide = emit(aten.full_like.default, rows, 1), torch.promote_types(dtype, torch.float32)
        total, count = (
            emit(aten.sum.dim_IntList, _where(emit, self.picked[x], part, 0), dims, keepdim, dtype=wide)
            for part in (rows, ones)
        )
        return emit(aten._to_copy.default, emit(aten.div.Tensor, total, count), dtype=dtype)


@registry.register
class ComputeUnderMasks(PassBase):
    """Compute on all elements, where those that a mask picks are only written back under that mask, or summed.

    Before: y = index_put(x, [mask], index(x, [mask]) * 0.1)
    After:  y = where(mask, x * 0.1, x)
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        if not any(_lone_mask(node.args[1]) for node in calls(exported_program, [aten.index.Tensor])):
            return PassResult(False)
        rewriter, replacements = _Rewriter(exported_program.graph), {}
        for node in calls(exported_program, (aten.index_put.default, *_TOTALS)):
            if new := rewriter.total(node) if node.target in _TOTALS else rewriter.put(node):
                replacements[node] = new
        replace(exported_program, replacements)
        return finish(exported_program, bool(replacements))
