"""Snapshots of a module's tensors, so that training on does not change an exported model.

A tensor in memory that torch allocated is cloned copy-on-write. Any other is copied to a spool: one that is mapped
from a checkpoint, shared with NumPy or through DLPack, or on another device.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor

from tico.export.registry import dtype_of, require
from tico.ir import Data, TensorData
from tico.ir.data import storage_key, tensor_chunks
from tico.ir.spool import Spool

_borrows = ContextVar("borrows", default=False)


@contextmanager
def borrowing() -> Iterator[None]:
    """Exports in the block take no snapshots. It is for a caller who owns the module, and will not change it."""
    token = _borrows.set(True)
    try:
        yield
    finally:
        _borrows.reset(token)


def _is_unshared(tensor: Tensor) -> bool:
    """Whether no view outside torch can exist already. Copy-on-write would not notice a write through one.

    NumPy makes a storage fixed in size. DLPack leaves no mark, but it holds the tensor or another of its storage.
    """
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata) - 1  # less `storage` itself
    return tensor.is_cpu and storage.resizable() and holders == 1 and tensor._use_count() == 1  # type: ignore[attr-defined]


class Snapshots:
    """Tied tensors share one snapshot."""

    def __init__(self) -> None:
        self._taken: dict[Hashable, tuple[Tensor, Data]] = {}
        self._spool = Spool()

    def of(self, tensor: Tensor) -> Data:
        require(
            not tensor.is_meta and tensor.layout is torch.strided, "it holds no dense values; load the weights first"
        )
        dtype_of(tensor.dtype)
        key = (storage_key(tensor), tensor.shape)
        if key not in self._taken:
            self._taken[key] = (
                tensor,
                TensorData(tensor.detach() if _borrows.get() and tensor.is_cpu else self._copy(tensor)),
            )
        return self._taken[key][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        is_unshared, tensor = _is_unshared(tensor), tensor.detach()
        if is_unshared:
            with suppress(RuntimeError, AttributeError):  # torch did not allocate the memory, as with safetensors
                return torch._lazy_clone(tensor)
        return self._spool.store(lambda: tensor_chunks(tensor), tensor.shape, tensor.dtype)
