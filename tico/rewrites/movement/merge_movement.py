from collections.abc import Callable

from tico.ir import Builder, Node, Op, Value, ops, rewrites


def _reshapes(g: Builder, outer: Node, inner: Node) -> Value:
    return g.reshape(inner.inputs[0], outer.attrs["shape"])


def _transposes(g: Builder, outer: Node, inner: Node) -> Value:
    return g.transpose(inner.inputs[0], [inner.attrs["perm"][axis] for axis in outer.attrs["perm"]])


def _broadcasts(g: Builder, outer: Node, inner: Node) -> Value:
    return g.broadcast_to(inner.inputs[0], outer.attrs["shape"])


def _slices(g: Builder, outer: Node, inner: Node) -> Value:
    begin = [a + b * step for a, b, step in zip(inner.attrs["begin"], outer.attrs["begin"], inner.attrs["step"])]
    step = [a * b for a, b in zip(inner.attrs["step"], outer.attrs["step"])]
    return g.slice(inner.inputs[0], begin, outer.attrs["size"], step)


_MERGES: dict[Op, Callable[[Builder, Node, Node], Value]] = {
    ops.RESHAPE: _reshapes,
    ops.TRANSPOSE: _transposes,
    ops.BROADCAST_TO: _broadcasts,
    ops.SLICE: _slices,
}


@rewrites(*_MERGES)
def merge_movement(g: Builder, node: Node) -> Value | None:
    """Make one reshape, transpose, broadcast or slice of two in a row.

    Before: y = reshape(reshape(x, [6]), [3, 2])
    After:  y = reshape(x, [3, 2])
    """
    inner = node.inputs[0].made_by(node.op)
    return _MERGES[node.op](g, node, inner) if inner and 0 not in node.output.shape else None
