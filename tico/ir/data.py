"""The contents of constants: bytes from a file or a literal, or a torch tensor. Never written to."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tico.ir.dtypes import DType
from tico.ir.spool import LARGE_BYTES, release_pages

if TYPE_CHECKING:
    import torch

SMALL_BYTES = 256
"""Constants up to this size are compared by value, and lie inside a file's flatbuffer."""

CHUNK_BYTES = 4 << 20


class Data(ABC):
    differs_by_chip = False
    """On a mesh, whether each chip has numbers of its own. Then there are none to read."""

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype
        self.nbytes = math.prod(shape) * dtype.itemsize

    @cached_property
    def key(self) -> Hashable:
        """Equal keys mean equal bytes in row-major order. A large constant's key is valid only while it is alive."""
        return b"".join(self.chunks()) if self.nbytes <= SMALL_BYTES and not self.differs_by_chip else self._identity()

    def array(self) -> np.ndarray:
        """The numbers, with bfloat16 widened to float32."""
        raw = np.frombuffer(b"".join(self.chunks()), self.dtype.storage)
        if self.dtype is DType.BFLOAT16:
            raw = (raw.astype(np.uint32) << 16).view(np.float32)
        return raw.reshape(self.shape)

    def reshaped(self, shape: tuple[int, ...]) -> Data:
        """The same bytes, which are not read for this, in another shape."""
        return _Reshaped(self, shape)

    @abstractmethod
    def tensor(self) -> torch.Tensor:
        """The numbers, without a copy. May be non-contiguous."""

    @abstractmethod
    def chunks(self) -> Iterator[memoryview]:
        """The bytes in row-major order, a little at a time."""

    @abstractmethod
    def _identity(self) -> Hashable: ...


class _Reshaped(Data):
    def __init__(self, whole: Data, shape: tuple[int, ...]) -> None:
        super().__init__(shape, whole.dtype)
        self._whole = whole

    def tensor(self) -> torch.Tensor:
        return self._whole.tensor().reshape(self.shape)

    def chunks(self) -> Iterator[memoryview]:
        return self._whole.chunks()

    def _identity(self) -> Hashable:
        return self._whole.key


class Blob:
    """Bytes, with a check that runs when they are first used."""

    def __init__(self, view: memoryview, check: Callable[[memoryview], None] | None = None) -> None:
        self.nbytes = view.nbytes
        self._view = view
        self._check = check

    def read(self) -> memoryview:
        if self._check is not None:
            self._check(self._view)
            self._check = None
        return self._view


class BytesData(Data):
    def __init__(self, blob: Blob, shape: tuple[int, ...], dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.blob = blob

    def tensor(self) -> torch.Tensor:
        import torch

        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype.to_torch(), device="cpu")
        raw = np.frombuffer(self.blob.read(), np.uint8)
        if raw.ctypes.data % self.dtype.itemsize or self.nbytes <= SMALL_BYTES:
            raw = raw.copy()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(raw).view(self.dtype.to_torch()).view(self.shape)

    def chunks(self) -> Iterator[memoryview]:
        yield self.blob.read()

    def _identity(self) -> Hashable:
        return self.blob


class TensorData(Data):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tuple(tensor.shape), DType.from_torch(tensor.dtype))
        self._tensor = tensor

    def tensor(self) -> torch.Tensor:
        return self._tensor

    def chunks(self) -> Iterator[memoryview]:
        for chunk in tensor_chunks(self._tensor):
            yield chunk
            if self.nbytes > CHUNK_BYTES and self._tensor.is_contiguous():  # a strided tensor rereads its pages
                release_pages()
        if self.nbytes > LARGE_BYTES:
            release_pages()

    def _identity(self) -> Hashable:
        return storage_key(self._tensor)


class ZeroData(Data):
    """The first value of a state that starts as zeros. It takes no memory, and no bytes in a file."""

    def tensor(self) -> torch.Tensor:
        import torch

        return torch.zeros((), dtype=self.dtype.to_torch(), device="cpu").expand(self.shape)

    def chunks(self) -> Iterator[memoryview]:
        for start in range(0, self.nbytes, CHUNK_BYTES):
            yield memoryview(bytes(min(CHUNK_BYTES, self.nbytes - start)))

    def _identity(self) -> Hashable:
        return ZeroData, self.nbytes


def storage_key(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """Equal for tensors that are the same bytes in the same memory, as tied weights are."""
    order = None if tensor.is_contiguous() else (tuple(tensor.shape), tensor.stride())
    # data_ptr() counts as a write, and would copy a copy-on-write storage.
    return tensor.untyped_storage()._cdata, tensor.dtype, tensor.storage_offset(), tensor.numel(), order


def tensor_chunks(tensor: torch.Tensor) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order, copying little at a time."""
    import torch

    if not tensor.numel():
        return
    if tensor.nbytes <= CHUNK_BYTES:
        copy = np.empty(tensor.nbytes, np.uint8)  # malloc reuses numpy's blocks, but often not torch's aligned ones
        torch.from_numpy(copy).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        yield copy.data
    elif len(tensor) == 1:
        yield from tensor_chunks(tensor[0])
    else:
        for part in tensor.split(max(1, CHUNK_BYTES * len(tensor) // tensor.nbytes)):
            yield from tensor_chunks(part)


def literal(numbers: Any, dtype: DType) -> Data:
    """Data from a number, nested lists or a numpy array, converted as a cast would."""
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.asarray(numbers).astype(np.float32 if dtype is DType.BFLOAT16 else dtype.storage)
    raw = array.reshape(-1)
    if dtype is DType.BFLOAT16:
        bits = raw.view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        raw = np.where(np.isnan(raw), 0x7FC0, nearest_even).astype(np.uint16)
    return BytesData(Blob(memoryview(raw.tobytes())), array.shape, dtype)
