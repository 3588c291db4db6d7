"""Which part of each operand one part of a result depends on. Both ways of using a mesh rest on this table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tico.ir import Node, Op, Value, ops


@dataclass(frozen=True)
class Split:
    """A tensor in `count` parts: index `i` on `axis` belongs to part `i // run % count`.

    So the parts survive a reshape that merges their axis with its neighbours.
    """

    axis: int
    run: int
    count: int

    @property
    def period(self) -> int:
        return self.run * self.count

    def fits(self, x: Value) -> bool:
        return x.static_shape[self.axis] % self.period == 0

    def unfolded(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The same elements as three axes, with the parts in the middle."""
        stride = self.run * math.prod(shape[self.axis + 1 :])
        return math.prod(shape[: self.axis + 1]) // self.period, self.count, stride

    def resized(self, shape: Sequence[int], parts: int) -> tuple[int, ...]:
        """The shape with that many parts."""
        return tuple(size // self.count * parts if axis == self.axis else size for axis, size in enumerate(shape))


Axes = Sequence[int | None] | None
"""For each operand, its axis that runs in step with an axis of the result, or None where all of it is read.

Operands that are left out at the end are read whole. None in place of the list: the operator mixes along that axis.
"""


def reshaped(split: Split, old: Value, new: Value) -> Split | None:
    """The split of `old`, in the shape of `new`."""
    if not old.numel:
        return None
    stride = split.unfolded(old.static_shape)[2]
    for axis in range(new.rank):
        run, rest = divmod(stride, math.prod(new.static_shape[axis + 1 :]))
        if not rest and (found := Split(axis, run, split.count)).fits(new):
            return found
    return None


def operand_splits(node: Node, split: Split, shares_heads: bool = False) -> list[Split | None] | None:
    """How to split the operands so that part `i` of the result needs only part `i` of each. None if there is no way.

    With `shares_heads`, keys may have fewer parts than queries, each for a run of those.
    """
    if not split.fits(node.output):
        return None
    if node.op is ops.RESHAPE:
        before = reshaped(split, node.output, node.inputs[0])
        return None if before is None else [before]
    if node.op is ops.SLICE and node.attrs["begin"][split.axis] % split.period:
        return None
    axes = _AXES[node.op](node, split.axis) if node.op in _AXES else None
    if axes is None:
        return None
    axes = [*axes, *[None] * len(node.inputs)][: len(node.inputs)]
    splits = [None if axis is None else replace(split, axis=axis) for axis in axes]
    if node.op in (ops.ATTENTION, ops.PAGED_ATTENTION) and split.axis == 1 and splits[1] is not None:
        heads, key_heads = (x.static_shape[1] for x in node.inputs[:2])
        run, rest = divmod(split.run * key_heads, heads)
        if rest and not (shares_heads and split.period == heads and split.count % key_heads == 0):
            return None
        splits[1:3] = [Split(1, 1, key_heads) if rest else replace(split, run=run)] * 2
    if node.op is ops.EXPERTS_IN:  # its result has a row for each choice
        run, rest = divmod(split.run, node.inputs[1].static_shape[1])
        if rest:
            return None
        splits[:2] = [replace(split, run=run)] * 2
    if node.op is ops.EXPERTS_OUT:
        splits[0] = replace(split, run=split.run * node.inputs[1].static_shape[1])
    return splits if all(part is None or part.fits(x) for x, part in zip(node.inputs, splits)) else None


def _aligned(x: Value, result: Value, axis: int) -> int | None:
    own = axis - (result.rank - x.rank)
    return own if own >= 0 and x.shape[own] != 1 else None


def _broadcast(node: Node, axis: int) -> Axes:
    return [_aligned(x, node.output, axis) for x in node.inputs]


def _first_operand(leaves_alone: Callable[[Node, int], bool]) -> Callable[[Node, int], Axes]:
    return lambda node, axis: [axis] if leaves_alone(node, axis) else None


def _reduction(node: Node, axis: int) -> Axes:
    if node.attrs.get("keep_dims"):
        return [axis]  # a reduced axis has one element, so it is never split
    gone = node.attrs.get("axes") or (node.attrs["axis"],)
    return [[kept for kept in range(node.inputs[0].rank) if kept not in gone][axis]]


def _matmul(node: Node, axis: int) -> Axes:
    a, b = node.inputs
    if axis == node.output.rank - 1:
        return [None, b.rank - 1 - node.attrs["adjoint_rhs"]]
    if axis == node.output.rank - 2:
        return [a.rank - 2 + node.attrs["adjoint_lhs"]]
    return _broadcast(node, axis)


def _gather(node: Node, axis: int) -> Axes:
    x, indices = node.inputs
    gathered, shared = node.attrs["axis"], node.attrs["batch_dims"]
    if axis < gathered:
        return [axis, axis if axis < shared else None]
    if axis - gathered + shared < indices.rank:
        return [None, axis - gathered + shared]
    return [axis - node.output.rank + x.rank]


def _gather_nd(node: Node, axis: int) -> Axes:
    x, indices = node.inputs
    return [None, axis] if axis < indices.rank - 1 else [axis - node.output.rank + x.rank]


def _update(node: Node, axis: int) -> Axes:
    return [axis, axis] if node.inputs[1].shape[axis] == node.output.shape[axis] else None


def _paged_attention(node: Node, axis: int) -> Axes:
    keys = _aligned(node.inputs[1], node.output, 1)
    return [1, keys, keys, None, None, 0] if axis == 1 else None


def _recurrent(node: Node, axis: int) -> Axes:
    return [1 if x.rank == 3 else None for x in node.inputs] if axis == 1 else None


_ON_ROWS = (ops.SOFTMAX, ops.LOG_SOFTMAX, ops.LAYER_NORM, ops.RMS_NORM, ops.TOPK_V2)
_ON_IMAGES = (
    *(ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.CONV_3D, ops.TRANSPOSE_CONV),
    *(ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D, ops.RESIZE_BILINEAR, ops.RESIZE_NEAREST_NEIGHBOR),
)
_AXES: dict[Op, Callable[[Node, int], Axes]] = {
    **dict.fromkeys((*ops.ELEMENTWISE, ops.BROADCAST_TO), _broadcast),
    **dict.fromkeys((*ops.REDUCTIONS, ops.ARG_MAX, ops.ARG_MIN), _reduction),
    **dict.fromkeys(_ON_ROWS, _first_operand(lambda node, axis: axis < node.output.rank - 1)),
    **dict.fromkeys(_ON_IMAGES, _first_operand(lambda node, axis: axis == 0)),
    **dict.fromkeys((ops.CUMSUM, ops.REVERSE_V2), _first_operand(lambda node, axis: axis != node.attrs["axis"])),
    **dict.fromkeys((ops.PAD, ops.MIRROR_PAD), _first_operand(lambda node, axis: not any(node.attrs["padding"][axis]))),
    ops.SLICE: _first_operand(lambda node, axis: node.attrs["step"][axis] == 1),
    ops.TILE: lambda node, axis: [axis],
    ops.TRANSPOSE: lambda node, axis: [node.attrs["perm"][axis]],
    ops.CONCATENATION: lambda node, axis: [axis] * len(node.inputs),
    ops.FULLY_CONNECTED: lambda node, axis: [None, 0, 0] if axis == node.output.rank - 1 else [axis],
    ops.BATCH_MATMUL: _matmul,
    ops.ATTENTION: lambda node, axis: _broadcast(node, axis) if axis < 2 else None,
    ops.PAGED_ATTENTION: _paged_attention,
    ops.PAGED_WRITE: lambda node, axis: [1, 1] if axis == 1 else None,
    ops.RECURRENT: _recurrent,
    ops.GATHER: _gather,
    ops.GATHER_ND: _gather_nd,
    ops.GATHER_ELEMENTS: lambda node, axis: [None if axis == node.attrs["axis"] else axis, axis],
    ops.DYNAMIC_UPDATE_SLICE: _update,
    ops.EXPERTS_IN: lambda node, axis: None if axis else [0, 0],
    ops.EXPERTS_OUT: lambda node, axis: None if axis else [0, 0, 0],
}
