from tico.errors import ExportError, InputError
from tico.ir import Builder, Node, Value, ops, rewrites
from tico.ir.dims import is_static
from tico.kernels import run_node

_ALWAYS_BYTES = 1 << 16
"""A result this small is folded even where it is larger than what it was computed from."""

_VIEWS = (ops.RESHAPE, ops.TRANSPOSE)


def _nbytes(value: Value) -> int:
    return int(value.numel) * value.dtype.itemsize


def _keeps_file_small(node: Node) -> bool:
    # A constant that something else reads too stays in the file, so folding frees nothing of it.
    freed = sum(_nbytes(value) for value in set(node.inputs) if len(value.uses) == 1)
    made = sum(map(_nbytes, node.outputs))
    if node.op is ops.BROADCAST_TO:
        return False
    if node.op is ops.RESHAPE and node.inputs[0].data and node.inputs[0].data.tensor().is_contiguous():
        return True  # the same bytes, which are stored once
    return made <= max(freed, _ALWAYS_BYTES)


@rewrites()
def fold_constants(g: Builder, node: Node) -> list[Value] | None:
    """Compute at export what depends on no input, unless that would make the file larger.

    Before: y = x + transpose(w) * 2
    After:  y = x + w2
    """
    data = [value.data for value in node.inputs if value.data is not None]
    if len(data) < len(node.inputs) or not is_static(tuple(node.attrs.values())) or not _keeps_file_small(node):
        return None
    try:
        results = run_node(node, [item.tensor() for item in data])
    except InputError as error:
        raise ExportError(f"{error}. It depends on no input, so the model itself fails there.") from error
    name = node.inputs[0].name if node.op in _VIEWS else ""
    return [g.tensor(result, name) for result in results]
