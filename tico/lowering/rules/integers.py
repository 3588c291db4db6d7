"""What keeps integers exact on a device that has only int32, and indices inside their tensors."""

from __future__ import annotations

from tico.ir import Value, ops
from tico.lowering.calls import require
from tico.lowering.lowerer import Lowerer
from tico.lowering.program import DeviceTensor, Upload

_KEEP_EVERY_NUMBER = (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST_TO, ops.TILE, ops.CONCATENATION)


def _is_within(constant: Value, low: int, high: int) -> bool:
    assert constant.data is not None
    numbers = constant.data.array()
    return not numbers.size or (low <= numbers.min() and numbers.max() <= high)


def require_int32(*operands: Value) -> None:
    for x in operands:
        if x.data is not None and x.dtype.is_integer:
            require(_is_within(x, -(2**31), 2**31 - 1), "a constant is beyond the device's int32")


def narrowed(tt: Lowerer, tensor: DeviceTensor) -> DeviceTensor:
    """The node's result, wrapped as PyTorch wraps it if it is an integer of 8 or 16 bits."""
    dtype = tt.result.dtype
    if not dtype.is_integer or dtype.itemsize >= 4:
        return tensor
    count = 1 << 8 * dtype.itemsize
    if dtype.storage.kind == "u":
        return tt.bitwise_and(tensor, count - 1)
    return tt.subtract(tt.bitwise_and(tt.add(tensor, count // 2), count - 1), count // 2)


def check_indices(tt: Lowerer, indices: Value, low: int, high: int) -> None:
    """ttnn checks no index. So a constant one is checked now, and one from the host whenever it is uploaded."""
    if indices.data is not None:
        require(_is_within(indices, low, high), "a constant index is out of range")
        return
    node = indices.node
    if (host := tt.host_of(indices)) is not None:
        for step in tt.program.steps:
            if isinstance(step, Upload) and step.host is host:
                lowest, highest = step.bounds or (low, high)
                step.bounds = max(low, lowest), min(high, highest)
    elif node is None:
        return
    elif node.op in _KEEP_EVERY_NUMBER or (node.op is ops.CAST and node.inputs[0].dtype.is_integer):
        for x in node.inputs:
            check_indices(tt, x, low, high)
    elif low == 0 and (signed := _before_counting_from_the_end(indices, high + 1)) is not None:
        check_indices(tt, signed, -high - 1, high)
    elif node.op is ops.ADD and (offset := node.inputs[1].scalar) is not None:
        check_indices(tt, node.inputs[0], low - offset, high - offset)


def _before_counting_from_the_end(indices: Value, size: int) -> Value | None:
    """`i`, if `indices` is `where(i < 0, i + size, i)`."""
    if (select := indices.made_by(ops.SELECT_V2)) is None:
        return None
    negative, shifted, signed = select.inputs
    for node, number in ((negative.made_by(ops.LESS), 0), (shifted.made_by(ops.ADD), size)):
        if node is None or node.inputs[0] is not signed or node.inputs[1].scalar != number:
            return None
    return signed
