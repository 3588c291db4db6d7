"""Noticing that a parameter has changed since a device took it."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor


def _copy(tensor: Tensor) -> Tensor:
    """Copy-on-write where torch allows it. Any write then moves the tensor to new memory, even one through `.data`."""
    if tensor.untyped_storage().resizable():  # NumPy fixes the size of a storage that it shares
        with suppress(RuntimeError):  # torch did not allocate the memory, as with safetensors
            return torch._lazy_clone(tensor.detach())
    return tensor.detach().clone()


def _place(tensor: Tensor) -> tuple[object, ...]:
    # data_ptr() would count as a write.
    return torch._C._data_address(tensor), tensor.storage_offset(), tensor.stride()  # type: ignore[attr-defined]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)


class Weights:
    """Copies of some tensors. Dynamo's guards see to it that their shapes and dtypes stay."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.copies = list(map(_copy, tensors))

    def are(self, tensors: Sequence[Tensor]) -> bool:
        """The bytes are compared only where the memory is no longer shared, or never was."""
        for place, (tensor, copy) in enumerate(zip(tensors, self.copies)):
            if _place(tensor) != _place(copy):
                if tensor.shape != copy.shape or not torch.equal(_bytes(tensor), _bytes(copy)):
                    return False
                if tensor.untyped_storage().resizable():
                    self.copies[place] = _copy(tensor)
        return True
