"""Each convolution arrives between two transposes. Sinking the second down to the next one's first cancels both."""

from collections.abc import Callable, Sequence
from typing import Any

from tico.ir import Builder, Node, Op, Value, ops, rewrites
from tico.ir.builder import inverse

Perm = tuple[int, ...]


def _channels_first(rank: int) -> Perm:
    return (0, rank - 1, *range(1, rank - 1))


def _pending(value: Value) -> Perm | None:
    """The permutation of the transpose that made `value`, if it goes from channels last to channels first."""
    node = value.made_by(ops.TRANSPOSE)
    perm = node.attrs["perm"] if node and value.rank >= 3 else None
    return perm if perm == _channels_first(value.rank) else None


def _untransposed(g: Builder, value: Value, perm: Perm) -> Value:
    if value.node and value.rank == len(perm) and _pending(value):
        return value.node.inputs[0]
    if value.numel == 1:
        return value
    value = g.at_rank(value, len(perm))
    if _is_vector(value):
        return g.reshape(value, [value.shape[axis] for axis in inverse(perm)])
    return g.transpose(value, inverse(perm))


def _is_vector(value: Value) -> bool:
    return sum(dim != 1 for dim in value.shape) <= 1


def _is_free(value: Value, rank: int) -> bool:
    """Whether having `value` in the other order takes no transpose at run time."""
    constant = value.data is not None and len(value.uses) == 1
    return constant or _is_vector(value) or (value.rank == rank and _pending(value) is not None)


def _by_old_axis(items: Sequence[Any], perm: Perm) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in inverse(perm))


def _elementwise(g: Builder, node: Node, inputs: list[Value], perm: Perm) -> Value:
    return g.transpose(g.clone_with(node, *inputs), perm)


def _on_axis(g: Builder, node: Node, inputs: list[Value], perm: Perm) -> Value:
    return g.transpose(g.clone_with(node, *inputs, axis=perm[node.attrs["axis"]]), perm)


def _on_every_axis(g: Builder, node: Node, inputs: list[Value], perm: Perm) -> Value:
    attrs = {name: _by_old_axis(item, perm) for name, item in node.attrs.items() if isinstance(item, tuple)}
    return g.transpose(g.clone_with(node, *inputs, **attrs), perm)


def _reduction(g: Builder, node: Node, inputs: list[Value], perm: Perm) -> Value:
    axes = [perm[axis] for axis in node.attrs["axes"]]
    result = g.reduce(node.op, inputs[0], axes, node.attrs["keep_dims"])
    kept = [axis for axis in perm if node.attrs["keep_dims"] or axis not in axes]
    return g.transpose(result, [sorted(kept).index(axis) for axis in kept])


_SINKS: dict[Op, Callable[[Builder, Node, list[Value], Perm], Value]] = {
    **dict.fromkeys(ops.ELEMENTWISE, _elementwise),
    **dict.fromkeys((ops.CONCATENATION, ops.REVERSE_V2, ops.CUMSUM), _on_axis),
    **dict.fromkeys((ops.SLICE, ops.PAD, ops.MIRROR_PAD, ops.TILE), _on_every_axis),
    **dict.fromkeys(ops.REDUCTIONS, _reduction),
}


@rewrites(*_SINKS, ops.GATHER)
def sink_transposes(g: Builder, node: Node) -> Value | None:
    """Move the transpose from NHWC to NCHW past an operator that works in either order.

    Before: y = relu(transpose(x, [0, 3, 1, 2]))
    After:  y = transpose(relu(x), [0, 3, 1, 2])
    """
    rank = max(value.rank for value in node.inputs)
    if node.op is ops.GATHER:
        x, indices = node.inputs
        if (perm := _pending(x)) and indices.rank == 1 and not node.attrs["batch_dims"]:
            return _on_axis(g, node, [_untransposed(g, x, perm), indices], perm)
        return None
    pending = [perm for value in node.inputs if value.rank == rank and (perm := _pending(value))]
    if not pending:
        return None
    # Transposing an NCHW operand, as in `x + conv(x)`, is usually free: a convolution needs that transpose too.
    costly = [value for value in node.inputs if not _is_free(value, rank)]
    if costly and (rank == 3 or len(costly) > len(pending) or any(value.data for value in costly)):
        return None
    inputs = [_untransposed(g, value, pending[0]) for value in node.inputs]
    return _SINKS[node.op](g, node, inputs, pending[0])
