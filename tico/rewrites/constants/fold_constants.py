"""Which nodes export folds. A file must not grow by it."""

from tico.errors import ExportError, InputError
from tico.ir import Data, Node, Rewriter, TensorData, Value, ops, rewrites
from tico.ir.dims import is_static
from tico.ir.quantized import comes_from_codes
from tico.rewrites.constants.folding import recipes
from tico.rewrites.constants.storing import evaluated

_ALWAYS_BYTES = 1 << 16
"""A result this small is folded even where it is larger than what it was computed from."""

_VIEWS = (ops.RESHAPE, ops.TRANSPOSE)


def _stored(value: Value) -> Value:
    """The constant that the file would hold for `value`. A broadcast is stored as its operand."""
    broadcast = value.made_by(ops.BROADCAST_TO)
    return broadcast.inputs[0] if broadcast and is_static(value.shape) else value


def _data(value: Value) -> Data:
    data = _stored(value).data
    assert data is not None
    return value.data or TensorData(data.tensor().expand(value.static_shape))


def _widens_scales(node: Node) -> bool:
    if node.op is not ops.CAST or not node.inputs[0].dtype.is_half or node.inputs[0].rank < 2:
        return False
    return any(reader.op is ops.MUL and comes_from_codes(reader.inputs[0]) for reader in node.output.uses)


def _keeps_file_small(node: Node) -> bool:
    if node.op in (ops.BROADCAST_TO, ops.DEQUANTIZE) or _widens_scales(node):
        return False
    if node.op is ops.RESHAPE and _data(node.inputs[0]).tensor().is_contiguous():
        return True  # the same bytes, which are stored once
    # A constant that something else reads too stays in the file, so folding frees nothing of it.
    freed = sum(value.nbytes for value in set(node.inputs) if value.data and len(value.uses) == 1)
    return sum(value.nbytes for value in node.outputs) <= max(freed, _ALWAYS_BYTES)


@rewrites()
def fold_constants(g: Rewriter, node: Node) -> list[Value] | None:
    """Compute at export what depends on no input, unless that would make the file larger.

    Before: y = x + transpose(w) * 2
    After:  y = x + w2
    """
    # An elementwise operator is better off before the broadcast, where `sink_broadcasts` puts it.
    operands = node.inputs if node.op in ops.ELEMENTWISE else map(_stored, node.inputs)
    if not all(value.data for value in operands) or not is_static(tuple(node.attrs.values())):
        return None
    if not node.op.folds or not _keeps_file_small(node):
        return None
    name = node.inputs[0].name if node.op in _VIEWS else ""
    try:
        return [evaluated(g, recipe, name) for recipe in recipes(node, [_data(value) for value in node.inputs])]
    except InputError as error:
        raise ExportError(f"{error}. It depends on no input, so the model itself fails there.") from error
