"""How much memory a Graph asks for, known from its shapes before anything is allocated."""

import math
from collections.abc import Callable, Iterator

from tico.circle.limits import LIMITS, within
from tico.ir import Dim, DType, Graph, Node, Op, Shape, Sym, Value, ops
from tico.ir.dims import bounds

_ITEMSIZES = {dtype: dtype.itemsize for dtype in DType}


def _padded_image(node: Node) -> Iterator[Shape]:
    batch, *sizes, channels = node.inputs[0].shape
    yield batch, *(size + sum(pair) for size, pair in zip(sizes, node.attrs["padding"])), channels


def _uncut_image(node: Node) -> Iterator[Shape]:
    (batch, *sizes, _), (channels, *kernel, _) = node.inputs[0].shape, node.inputs[1].shape
    yield batch, *(size * step + taps for size, step, taps in zip(sizes, node.attrs["stride"], kernel)), channels


def _broadcast_stacks(node: Node) -> Iterator[Shape]:
    return (node.output.shape[:-2] + x.shape[-2:] for x in node.inputs if x.rank > 2)


def _resized_rows(node: Node) -> Iterator[Shape]:
    (batch, height, width, channels), (rows, columns) = node.inputs[0].shape, node.attrs["size"]
    yield from ((batch, height, columns, channels), (batch, rows, width, channels))


def _gathered_pages(node: Node) -> Iterator[Shape]:
    """Attention may copy all the pages in its table."""
    _, keys, values, _, pages, *_ = node.inputs
    return ((*pages.shape, *cache.shape[1:]) for cache in (keys, values))


WINDOWS = (ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.CONV_3D, ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D)
_SCRATCH: dict[Op, Callable[[Node], Iterator[Shape]]] = {
    **dict.fromkeys(WINDOWS, _padded_image),
    ops.TRANSPOSE_CONV: _uncut_image,
    ops.BATCH_MATMUL: _broadcast_stacks,
    ops.PAGED_ATTENTION: _gathered_pages,
    **dict.fromkeys((ops.RESIZE_BILINEAR, ops.RESIZE_NEAREST_NEIGHBOR), _resized_rows),
}
"""The shapes of a kernel's temporaries, where those can be far larger than its operands and its result."""


class _Sizes:
    """Sizes in bytes, with each dynamic dimension at its lowest."""

    def __init__(self) -> None:
        self._counts: dict[Shape, int] = {}

    @staticmethod
    def lowest(dim: Dim) -> int:
        return int(max(bounds(dim)[0], 0)) if isinstance(dim, Sym) else dim

    def of(self, shape: Shape, dtype: DType, where: object) -> int:
        count = self._counts.get(shape)
        if count is None:
            # An empty tensor's other dimensions still make strides, masks and loops.
            count = self._counts[shape] = math.prod(max(self.lowest(dim), 1) for dim in shape)
        size = count * _ITEMSIZES[dtype]
        if size > LIMITS["tensor"].most:
            within("tensor", size, where)
        return size

    def scratch(self, node: Node) -> int:
        if "stride" in node.attrs:
            steps = (*node.attrs["stride"], *node.attrs.get("dilation", ()), *sum(node.attrs["padding"], ()))
            within("window", max(abs(self.lowest(n)) for n in steps), node)
        return sum(self.of(shape, node.output.dtype, node) for shape in _SCRATCH[node.op](node))


def peak_bytes(graph: Graph) -> int:
    """The most that inputs, state and computed tensors take at one time. Raises BeyondLimit for a huge tensor."""
    sizes = _Sizes()
    given = [*graph.inputs, *graph.state_before.values()]
    held = {value: sizes.of(value.shape, value.dtype, f"the input {value.name}") for value in given}
    readers: dict[Value, Node] = {value: node for node in (*graph.nodes, graph.end) for value in node.inputs}
    live = peak = sum(held.values())
    for node in graph.nodes:
        for value in node.outputs:
            held[value] = size = sizes.of(value.shape, value.dtype, node)
            live += size
        peak = max(peak, live + sizes.scratch(node) if node.op in _SCRATCH else live)
        for nested in node.graphs:
            peak = max(peak, live + peak_bytes(nested))
        for value in (*node.inputs, *node.outputs):
            if readers.get(value, node) is node:
                live -= held.pop(value, 0)
    # A tensor that is returned several times is copied for each.
    return max(peak, sum(sizes.of(value.shape, value.dtype, "an output") for value in graph.end.inputs))
