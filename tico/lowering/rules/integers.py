"""What keeps integers exact on a device that has only int32, and indices inside their tensors."""

from __future__ import annotations

from tico.ir import Value
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.program.calls import refuse_unless
from tico.program.specs import UINT32, Layout
from tico.program.steps import DeviceTensor


def _is_within(constant: Value, low: int, high: int) -> bool:
    assert constant.data is not None
    numbers = constant.data.array()
    return not numbers.size or (low <= numbers.min() and numbers.max() <= high)


def require_int32(*operands: Value) -> None:
    for x in operands:
        if x.data is not None and x.dtype.is_integer:
            refuse_unless(_is_within(x, -(2**31), 2**31 - 1), "a constant is beyond the device's int32")


def narrowed(tt: Lowerer, tensor: DeviceTensor) -> DeviceTensor:
    """The node's result, wrapped as PyTorch wraps it if it is an integer of 8 or 16 bits."""
    dtype = tt.result.dtype
    if not dtype.is_integer or dtype.itemsize >= 4:
        return tensor
    count = 1 << 8 * dtype.itemsize
    if dtype.storage.kind == "u":
        return tt.bitwise_and(tensor, count - 1)
    return tt.subtract(tt.bitwise_and(tt.add(tensor, count // 2), count - 1), count // 2)


def as_indices(tt: Lowerer, indices: Value, size: int, layout: Layout, shape: Sizes) -> DeviceTensor:
    """ttnn checks no index. A constant one is checked here, one from the host on upload, and others by the Guard."""
    refuse_unless(indices.data is None or _is_within(indices, 0, size - 1), "a constant index is out of range")
    return tt.get(indices, layout, shape=shape, dtype=UINT32, bounds=(0, size - 1))
