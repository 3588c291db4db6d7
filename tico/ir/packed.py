"""Integers of fewer than 8 bits. Each byte holds several, in row-major order, with the first in its lowest bits."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tico.ir.data import Data
from tico.ir.dtypes import DType

if TYPE_CHECKING:
    import torch


def packed_bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def unpack(raw: np.ndarray, bits: int, dtype: DType) -> np.ndarray:
    """A vector with a byte for each number in a vector of bytes."""
    numbers = np.empty((len(raw), 8 // bits), dtype.storage)
    for place in range(8 // bits):
        # Shifting back from the top of the byte extends the sign.
        np.right_shift((raw << (8 - bits * (place + 1))).view(dtype.storage), 8 - bits, out=numbers[:, place])
    return numbers.reshape(-1)


def pack_nibbles(numbers: np.ndarray) -> np.ndarray:
    """From a vector of bytes, whose low halves count."""
    raw = np.pad(numbers.view(np.uint8), (0, len(numbers) % 2))
    return (raw[::2] & 15) | (raw[1::2] << 4)


class Unpacked(Data):
    """The int8 or uint8 numbers that the bytes of `stored` hold. They are unpacked each time that they are read."""

    def __init__(self, stored: Data, shape: tuple[int, ...], dtype: DType, bits: int) -> None:
        super().__init__(shape, dtype)
        self.stored, self.bits = stored, bits

    def reshaped(self, shape: tuple[int, ...]) -> Data:
        return Unpacked(self.stored, shape, self.dtype, self.bits)

    def tensor(self) -> torch.Tensor:
        import torch

        numbers, at = np.empty(self.nbytes, np.uint8), 0
        for chunk in self.chunks():
            numbers[at : (at := at + len(chunk))] = chunk
        return torch.from_numpy(numbers.view(self.dtype.storage)).view(self.shape)

    def chunks(self) -> Iterator[memoryview]:
        left = self.nbytes
        for chunk in self.stored.chunks():
            numbers = unpack(np.frombuffer(chunk, np.uint8), self.bits, self.dtype)[:left]
            left -= len(numbers)
            yield numbers.view(np.uint8).data

    def _identity(self) -> Hashable:
        return self.stored.key, self.dtype, self.bits, self.nbytes


class _Nibbles(Data):
    def __init__(self, numbers: Data) -> None:
        super().__init__((packed_bytes(numbers.nbytes, 4),), DType.UINT8)
        self._numbers = numbers

    def tensor(self) -> torch.Tensor:
        import torch

        return torch.from_numpy(self.array().copy())

    def chunks(self) -> Iterator[memoryview]:
        odd = np.empty(0, np.uint8)
        for chunk in self._numbers.chunks():
            numbers = np.concatenate([odd, np.frombuffer(chunk, np.uint8)])
            even, odd = np.split(numbers, [len(numbers) // 2 * 2])
            yield pack_nibbles(even).data
        yield pack_nibbles(odd).data

    def _identity(self) -> Hashable:
        return "nibbles", self._numbers.key


def nibbles_of(numbers: Data) -> Data:
    """The bytes that hold numbers from -8 to 7."""
    return numbers.stored if isinstance(numbers, Unpacked) and numbers.bits == 4 else _Nibbles(numbers)


def stored_bytes(data: Data) -> int:
    return data.stored.nbytes if isinstance(data, Unpacked) else data.nbytes
