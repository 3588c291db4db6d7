"""Refusing operands for which an operator has no result. No export makes them, so declarations do not check."""

from collections.abc import Callable

from tico.circle.reading.memory import WINDOWS
from tico.ir import Dim, Graph, GraphError, Node, Op, Value, ops
from tico.ir.ops.declare import expect


def _check_floats(node: Node, most: float) -> None:
    expect(node.output.dtype.is_float, "it takes floats")


def _check_image(node: Node, most: float) -> None:
    if 0 not in node.output.shape:
        expect(not any(0 in x.shape for x in node.inputs), "the image or the kernel has no pixels or no channels")


def _check_places(node: Node, indices: Value, sizes: tuple[Dim, ...], most: float) -> None:
    """The last axis of `indices` runs through `sizes`, if there are several."""
    if 0 in indices.shape or 0 in node.output.shape:
        return
    expect(0 not in sizes, "it indexes an empty axis")
    if indices.data is not None and indices.data.nbytes <= most:
        for column, size in zip(indices.data.array().reshape(-1, len(sizes)).T, sizes):
            low, high = int(column.min()), int(column.max())
            fits = low >= 0 and (not isinstance(size, int) or high < size)
            expect(fits, f"index {low if low < 0 else high} is out of range for size {size}")


def _check_gather(node: Node, most: float) -> None:
    x, indices = node.inputs
    _check_places(node, indices, (x.shape[node.attrs["axis"]],), most)


def _check_coordinates(node: Node, most: float) -> None:
    x, indices = node.inputs if node.op is ops.GATHER_ND else (node.output, node.inputs[0])
    _check_places(node, indices, x.shape[: int(indices.shape[-1])], most)


_CHECKS: dict[Op, Callable[[Node, float], None]] = {
    ops.ATAN2: _check_floats,
    **dict.fromkeys((*WINDOWS, ops.TRANSPOSE_CONV, ops.RESIZE_BILINEAR, ops.RESIZE_NEAREST_NEIGHBOR), _check_image),
    **dict.fromkeys((ops.GATHER, ops.GATHER_ELEMENTS), _check_gather),
    **dict.fromkeys((ops.GATHER_ND, ops.SCATTER_ND), _check_coordinates),
}


def check_operands(graph: Graph, most: float) -> None:
    """Constants of more than `most` bytes are not read."""
    for node in graph.all_nodes():
        if node.op in _CHECKS:
            try:
                _CHECKS[node.op](node, most)
            except GraphError as error:
                raise GraphError(f"{node.op} at {node.source}: {error}") from None
