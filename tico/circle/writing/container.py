"""Writing the bytes of a file: the flatbuffer, the weights after it, and the checksums over both."""

import json
from collections.abc import Hashable
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
import xxhash

from tico.circle.contents import (
    ALIGNMENT,
    CHECKSUMS,
    DESCRIPTION,
    DIGEST,
    LENGTH,
    NOTES,
    graph_digest,
    our_contents,
)
from tico.circle.contents import CIRCLE as CIRCLE
from tico.circle.contents import TFLITE as TFLITE
from tico.circle.metadata import version_needed
from tico.circle.reading.read import model_of
from tico.errors import ExportError, TicoError
from tico.ir import Data
from tico.ir.data import SMALL_BYTES, Blob
from tico_schema import circle as schema

_BUFFER_OFFSET_SLOT = 6


class _InlineBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, len(self.data))  # the bindings ignore force_align
        return super().Pack(builder)


class Buffers:
    """The buffers of a file that is being written. Each constant is stored once."""

    def __init__(self) -> None:
        self.tables = [schema.BufferT()]
        self.outside: dict[int, Data] = {}
        self._indices: dict[Hashable, int] = {}

    def inline(self, content: bytes) -> int:
        self.tables.append(_InlineBuffer(data=np.frombuffer(content, np.uint8)))
        return len(self.tables) - 1

    def add(self, data: Data) -> int:
        if not data.nbytes:
            return 0
        key = data.key
        if key not in self._indices:
            self._indices[key] = len(self.tables)
            if data.nbytes <= SMALL_BYTES:
                self.inline(b"".join(data.chunks()))
            else:
                self.outside[len(self.tables)] = data
                self.tables.append(schema.BufferT(offset=1, size=data.nbytes))  # the offset is filled in later
        return self._indices[key]


class _Unwritten(Blob):
    """A weight that is not written yet, presented to the reader as if it were in the file."""

    def __init__(self, data: Data) -> None:
        super().__init__(memoryview(b""))
        self.nbytes, self._data = data.nbytes, data

    def read(self) -> memoryview:
        return memoryview(b"".join(self._data.chunks()))


def _require_readable(flat: bytearray, buffers: Buffers) -> None:
    """Refuse to write a file that would not open. It runs the reader itself, so the two cannot disagree."""
    try:
        contents = our_contents(memoryview(flat), "it", lambda _, index, __: _Unwritten(buffers.outside[index]))
        model_of(contents, "it")
    except TicoError as error:
        raise ExportError(
            f"The model cannot be saved, since the file would not open: {error}. Change the model there."
        ) from error


def write_container(file: BinaryIO, model: Any, buffers: Buffers, notes: dict[str, Any], identifier: bytes) -> None:
    """Stream the weights, then go back and write the flatbuffer with their checksums."""
    text = json.dumps({"format": version_needed(notes), **notes}, separators=(",", ":")).encode()
    notes_index = buffers.inline(text)
    sums_index = buffers.inline(bytes(LENGTH.size + DIGEST * (1 + len(buffers.outside))))
    model.description, model.buffers = DESCRIPTION, buffers.tables
    model.metadata = [schema.MetadataT(NOTES, notes_index), schema.MetadataT(CHECKSUMS, sums_index)]
    builder = flatbuffers.Builder(1 << 16)
    builder.Finish(model.Pack(builder), identifier)
    flat = bytearray(builder.Output())
    root, end = schema.Model.GetRootAs(flat), len(flat)
    for index, data in buffers.outside.items():
        table, end = root.Buffers(index)._tab, end + -end % ALIGNMENT
        LENGTH.pack_into(flat, table.Pos + table.Offset(_BUFFER_OFFSET_SLOT), end)
        end += data.nbytes
    _require_readable(flat, buffers)

    file.write(flat)
    digests = []
    for data in buffers.outside.values():
        file.write(bytes(-file.tell() % ALIGNMENT))
        digest = xxhash.xxh3_128()
        for chunk in data.chunks():
            digest.update(chunk)
            file.write(chunk)
        digests.append(digest.digest())

    table = root.Buffers(sums_index)._tab
    start = table.Vector(table.Offset(4))
    sums = LENGTH.pack(len(flat)) + bytes(DIGEST) + b"".join(digests)
    flat[start : start + len(sums)] = sums
    at = start + LENGTH.size
    flat[at : at + DIGEST] = graph_digest(memoryview(flat), at)
    file.seek(0)
    file.write(flat)
