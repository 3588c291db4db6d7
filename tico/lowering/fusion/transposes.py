"""Transposes with reshapes between them, as around 1-D convolutions and in `x.flatten(2).transpose(1, 2)`."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.lowering.fusion.activation import ACTIVATIONS
from tico.lowering.fusion.views import runs_of, view_of
from tico.lowering.select.layouts import is_mostly_padding
from tico.rewrites.match import before_reshapes


@rewrites(*(op for op, _ in ACTIVATIONS.values()))
def apply_before_transpose(g: Builder, node: Node) -> Value | None:
    """Move an activation next to the layer that can apply it, and out from between two transposes.

    Before: y = gelu(reshape(transpose(x)))
    After:  y = reshape(transpose(gelu(x)))
    """
    transpose = before_reshapes(node.inputs[0], alone=True).made_by(ops.TRANSPOSE, alone=True)
    if transpose is None:
        return None
    return g.reshape(g.clone_with(transpose, g.clone_with(node, transpose.inputs[0])), node.output.shape)


@rewrites(ops.TRANSPOSE)
def transpose_before_constants(g: Builder, node: Node) -> Value | None:
    """Move a transpose up to another, past a class token and position embeddings, so that the two merge.

    Before: y = transpose(cat([token, reshape(transpose(x))]) + places)
    After:  y = cat([transpose(token), transpose(reshape(transpose(x)))]) + transpose(places)
    """
    (x,), perm = node.inputs, node.attrs["perm"]
    start = x
    while (varying := _beside_constants(start)) is not None:
        start = varying
    if start is x or x.node is None or not start.made_by(ops.RESHAPE, alone=True):
        return None
    if not before_reshapes(start, alone=True).made_by(ops.TRANSPOSE, alone=True):
        return None
    moved = {"axis": perm.index(x.node.attrs["axis"])} if x.node.op is ops.CONCATENATION else {}
    g.source = x.node.source
    return g.clone_with(x.node, *(g.transpose(g.at_rank(y, x.rank), perm) for y in x.node.inputs), **moved)


def _beside_constants(x: Value) -> Value | None:
    """The one operand that is no constant, of a sum or a concatenation that nothing else reads."""
    node = x.made_by(ops.ADD, ops.CONCATENATION, alone=True)
    varying = [y for y in node.inputs if y.data is None] if node else []
    return varying[0] if len(varying) == 1 and varying[0].rank == x.rank else None


@rewrites(ops.TRANSPOSE)
def merge_transposes(g: Builder, node: Node) -> Value | None:
    """Make one transpose, or none, of two.

    Before: y = transpose(reshape(transpose(x: [1, 4, 4, 8], [0, 3, 1, 2]), [1, 8, 16]), [0, 2, 1])
    After:  y = reshape(x, [1, 16, 8])
    """
    inner = before_reshapes(node.inputs[0]).made_by(ops.TRANSPOSE)
    view = view_of(node.output)
    if inner is None or view.base is not view_of(inner.inputs[0]).base or view.base.numel != node.output.numel:
        return None
    runs = runs_of(view.axes)
    if len(runs) > 1 and (len(runs) > 4 or len(inner.output.uses) > 1):
        return None
    in_memory = sorted(runs, key=lambda run: -run[1])
    x = before_reshapes(view.base)
    if len(runs) > 1:
        x = g.transpose(g.reshape(x, [size for size, _ in in_memory]), map(in_memory.index, runs))
    return g.reshape(x, node.output.shape)


@rewrites(ops.TRANSPOSE)
def squeeze_transpose(g: Builder, node: Node) -> Value | None:
    """Leave out axes of one element where tiles would pad them to 32.

    Before: y = transpose(x: [1, 1, 3000, 384], [0, 3, 1, 2])
    After:  y = reshape(transpose(reshape(x, [3000, 384]), [1, 0]), [1, 384, 1, 3000])
    """
    (x,), perm = node.inputs, node.attrs["perm"]
    if not any(1 in y.shape[-2:] and is_mostly_padding(y.static_shape) for y in (x, node.output)):
        return None
    kept = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    squeezed = g.reshape(x, [x.shape[axis] for axis in kept])
    return g.reshape(g.transpose(squeezed, [kept.index(axis) for axis in perm if axis in kept]), node.output.shape)
