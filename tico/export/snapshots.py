"""Snapshots of a module's tensors, so that training on does not change an exported model.

A tensor in memory that torch allocated is cloned copy-on-write. Any other is copied to a spool: one that is mapped
from a checkpoint, shared with NumPy, or on another device.
"""

from collections.abc import Hashable
from contextlib import suppress

import torch
from torch import Tensor

from tico.export.registry import dtype_of, require
from tico.ir import Data, TensorData
from tico.ir.data import storage_key, tensor_chunks
from tico.ir.spool import Spool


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
            self._taken[key] = tensor, TensorData(self._copy(tensor.detach()))
        return self._taken[key][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        # A storage that is not resizable may have a NumPy view, whose writes copy-on-write would not notice.
        if tensor.is_cpu and tensor.untyped_storage().resizable():
            with suppress(RuntimeError, AttributeError):  # torch did not allocate the memory, as with safetensors
                return torch._lazy_clone(tensor)
        return self._spool.store(lambda: tensor_chunks(tensor), tensor.shape, tensor.dtype)
