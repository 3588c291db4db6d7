"""Spools: temporary files for the copies of weights that an export has to make, so that they stay out of memory.

A spool keeps its first 16 MiB in memory and the rest in unnamed files in `TMPDIR`, or in memory if that has no room.
Tensors map those files, and whoever has read one calls `release_pages`.
"""

from __future__ import annotations

import math
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO, TYPE_CHECKING

from tico.support.heap import trim_heap

if TYPE_CHECKING:
    import torch

Chunks = Iterable[bytes | memoryview]

LARGE_BYTES = 1 << 14
"""Up to this size a tensor always stays in memory."""

_MEMORY_BYTES = 16 << 20
_FILE_BYTES = 256 << 20
_ALIGNMENT = 64

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def release_pages() -> None:
    """Drop the spools' pages from this process's memory. They are read from the files again when needed."""
    for mapping in list(_mappings) if hasattr(mmap, "MADV_DONTNEED") else ():
        with suppress(OSError):  # locked pages stay
            mapping.madvise(mmap.MADV_DONTNEED)


class Spool:
    def __init__(self) -> None:
        self._in_memory = 0
        self._current: tuple[IO[bytes], mmap.mmap] | None = None
        self._end = self._since_trim = 0

    def store(self, chunks: Callable[[], Chunks], shape: Iterable[int], dtype: torch.dtype) -> torch.Tensor:
        """A contiguous tensor of these bytes. `chunks` is called a second time if the temporary folder is full."""
        import torch

        shape = tuple(shape)
        size = math.prod(shape) * dtype.itemsize
        if size > LARGE_BYTES and self._in_memory + size > _MEMORY_BYTES:
            with suppress(OSError):
                return torch.frombuffer(self._written(chunks(), size), dtype=dtype).view(shape)
        self._in_memory += size
        raw = torch.empty(size, dtype=torch.uint8, device="cpu")
        view, at = raw.numpy().data, 0
        for chunk in chunks():
            view[at : (at := at + len(chunk))] = chunk
        return raw.view(dtype).view(shape)

    def _written(self, chunks: Chunks, size: int) -> memoryview:
        if self._current is None or self._end + size > len(self._current[1]):
            file: IO[bytes] = tempfile.TemporaryFile(buffering=0, prefix="tt-export-")  # noqa: SIM115 (closed with the spool)
            weakref.finalize(self, file.close)
            file.truncate(max(size, _FILE_BYTES))
            self._current, self._end = (file, mmap.mmap(file.fileno(), 0)), 0
            _mappings.add(self._current[1])
        (file, mapping), start = self._current, self._end
        # A full disk makes write() raise, whereas storing through the mapping would crash the process.
        file.seek(start)
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                rest = rest[file.write(rest) :]
        self._end = start + size + -size % _ALIGNMENT
        self._since_trim += size
        if self._since_trim > _MEMORY_BYTES:
            self._since_trim = 0
            trim_heap()
        return memoryview(mapping)[start : start + size]
