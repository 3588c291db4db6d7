"""Running a mapped file with only one weight in memory at a time, or one block of it."""

from typing import Any

from tico.devices.cpu.binding import BoundKernel
from tico.devices.cpu.weights import drop_weight
from tico.ir import Builder, Node, Value, ops, rewrites
from tico.ir.data import Blob, BytesData
from tico.ir.spool import LARGE_BYTES

_BLOCK_BYTES = 128 << 20


@rewrites(ops.FULLY_CONNECTED)
def multiply_in_blocks(g: Builder, node: Node) -> Value | None:
    """Take a large weight some rows at a time.

    Before: y = linear(x, w)
    After:  y = cat([linear(x, w[:n]), linear(x, w[n:])], -1)
    """
    x, weight, *bias = node.inputs
    if not isinstance(weight.data, BytesData) or weight.nbytes <= _BLOCK_BYTES or weight.shape[0] == 1:
        return None
    (rows, columns), content, parts = weight.static_shape, weight.data.blob.read(), []
    step, row_bytes = max(_BLOCK_BYTES * rows // weight.nbytes, 1), weight.nbytes // rows
    for first in range(0, rows, step):
        count = min(step, rows - first)
        block = BytesData(Blob(content[first * row_bytes :][: count * row_bytes]), (count, columns), weight.dtype)
        parts.append(g.clone_with(node, x, Value.constant(block), *(g.narrow(b, 0, first, count) for b in bias)))
    return g.concat(parts, -1)


def streamed(call: BoundKernel) -> BoundKernel:
    node, kernel, operands = call
    weights = [x.data for x in node.inputs if x.data is not None and x.nbytes > LARGE_BYTES]

    def run(*given: Any) -> Any:
        result = kernel(*given)
        for data in weights:
            drop_weight(data)
        return result

    return BoundKernel(node, run, operands) if weights else call
