from tico.ir import Builder, DType, Node, Value, ops, rewrites
from tico.ir.quantized import as_floats

_FEWEST_NUMBERS = 1024


def _is_a_weight(x: Value) -> bool:
    products = (ops.FULLY_CONNECTED, ops.BATCH_MATMUL)
    return all(
        _is_a_weight(node.output) if node.op is ops.TRANSPOSE else node.op in products and node.inputs[0] is not x
        for node in x.uses
    )


@rewrites(ops.CAST)
def keep_quantized(g: Builder, node: Node) -> Value | None:
    """The weight of a quantised layer that a model writes out itself stays bytes in the file.

    Before: y = linear(x, cast(w: int8, float32)) * scales
    After:  y = linear(x, dequantize(w, 1)) * scales
    """
    (x,) = node.inputs
    if x.data is None or x.dtype is not DType.INT8 or x.rank != 2 or int(x.numel) < _FEWEST_NUMBERS:
        return None
    return (
        g.cast(as_floats(g, x), node.output.dtype) if node.output.dtype.is_float and _is_a_weight(node.output) else None
    )
