import numpy as np

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.ir.dims import is_static


@rewrites()
def remove_empty(g: Builder, node: Node) -> list[Value] | None:
    """Compute nothing for a tensor without elements, and read nothing from one.

    Before: y = concat(exp(a: [3, 0]), b)
    After:  y = b
    """
    if node.op is ops.TRIM:  # its type only bounds its shape
        return None
    if all(0 in value.shape and is_static(value.shape) for value in node.outputs):
        return [g.constant(np.zeros(value.static_shape), value.dtype) for value in node.outputs]
    if node.op is ops.CONCATENATION and any(value.shape[node.attrs["axis"]] == 0 for value in node.inputs):
        return [g.concat(node.inputs, node.attrs["axis"])]
    return None
