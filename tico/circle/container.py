"""The bytes of a file: the flatbuffer, the weights after it, and the checksums over both."""

import json
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
import xxhash

from tico.errors import FileFormatError
from tico.ir import Data
from tico.ir.data import SMALL_BYTES, Blob
from tico_schema import circle as schema

FORMAT_VERSION = 1
CIRCLE, TFLITE = b"CIR0", b"TFL3"

_DESCRIPTION = b"tt-export"
_NOTES, _CHECKSUMS = b"tico", b"tico.checksums"
_ALIGNMENT = 64
_DIGEST = 16
_LENGTH = struct.Struct("<Q")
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


def _graph_digest(flat: memoryview, at: int) -> bytes:
    """Over the flatbuffer but for its identifier, and for the digest itself, which lies at `at`."""
    digest = xxhash.xxh3_128(flat[:4])
    digest.update(flat[8:at])
    digest.update(flat[at + _DIGEST :])
    return digest.digest()


def _data_start(buffer: Any) -> int:
    return buffer._tab.Vector(buffer._tab.Offset(4))


def write_container(file: BinaryIO, model: Any, buffers: Buffers, notes: dict[str, Any], identifier: bytes) -> None:
    """Stream the weights, then go back and write the flatbuffer with their places and checksums."""
    text = json.dumps({"format": FORMAT_VERSION, **notes}, separators=(",", ":")).encode()
    notes_index = buffers.inline(text)
    sums_index = buffers.inline(bytes(_LENGTH.size + _DIGEST * (1 + len(buffers.outside))))
    model.description, model.buffers = _DESCRIPTION, buffers.tables
    model.metadata = [schema.MetadataT(_NOTES, notes_index), schema.MetadataT(_CHECKSUMS, sums_index)]
    builder = flatbuffers.Builder(1 << 16)
    builder.Finish(model.Pack(builder), identifier)
    flat = bytearray(builder.Output())
    root = schema.Model.GetRootAs(flat)

    file.write(flat)
    digests = []
    for index, data in buffers.outside.items():
        file.write(bytes(-file.tell() % _ALIGNMENT))
        table = root.Buffers(index)._tab
        _LENGTH.pack_into(flat, table.Pos + table.Offset(_BUFFER_OFFSET_SLOT), file.tell())
        digest = xxhash.xxh3_128()
        for chunk in data.chunks():
            digest.update(chunk)
            file.write(chunk)
        digests.append(digest.digest())

    start = _data_start(root.Buffers(sums_index))
    sums = _LENGTH.pack(len(flat)) + bytes(_DIGEST) + b"".join(digests)
    flat[start : start + len(sums)] = sums
    at = start + _LENGTH.size
    flat[at : at + _DIGEST] = _graph_digest(memoryview(flat), at)
    file.seek(0)
    file.write(flat)


@dataclass
class Container:
    model: Any
    """The flatbuffer, as the bindings' objects."""
    blobs: list[Blob]
    notes: dict[str, Any] | None
    """Our metadata; None in another tool's file."""


def damaged(name: str, cause: str) -> FileFormatError:
    return FileFormatError(f"{name} is damaged: {cause}. Copy or export it again.")


def _check_weight(name: str, index: int, expected: bytes, view: memoryview) -> None:
    if xxhash.xxh3_128_digest(view) != expected:
        raise damaged(name, f"the checksum of the weight in buffer {index} does not match")


def _read_notes(content: memoryview, root: Any, name: str) -> tuple[dict[str, Any] | None, list[bytes]]:
    """Our metadata and the weights' digests, once the graph's own digest has held."""
    entries = (root.Metadata(i) for i in range(root.MetadataLength()))
    found = {entry.Name(): root.Buffers(entry.Buffer()) for entry in entries if entry.Name() in (_NOTES, _CHECKSUMS)}
    # One flipped bit can hide one of the three marks of our files, but not all.
    if not found and root.Description() != _DESCRIPTION:
        return None, []
    if len(found) < 2:
        raise damaged(name, "its metadata is missing")
    sums = found[_CHECKSUMS].DataAsNumpy().tobytes()
    (length,), at = _LENGTH.unpack_from(sums), _data_start(found[_CHECKSUMS]) + _LENGTH.size
    digests = [sums[i : i + _DIGEST] for i in range(_LENGTH.size, len(sums), _DIGEST)]
    if length > len(content):
        raise damaged(name, f"it is cut short, at {len(content)} bytes of at least {length}")
    if _graph_digest(content[:length], at) != digests[0]:
        raise damaged(name, "the checksum of its graph does not match")
    notes = json.loads(found[_NOTES].DataAsNumpy().tobytes())
    if notes["format"] > FORMAT_VERSION:
        raise FileFormatError(
            f"{name} has format version {notes['format']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tt-export."
        )
    return notes, digests[1:]


def read_container(content: memoryview, name: str) -> Container:
    root = schema.Model.GetRootAs(content)
    notes, digests = _read_notes(content, root, name)
    model = schema.ModelT.InitFromObj(root)
    blobs, expected = [], iter(digests)
    for index, buffer in enumerate(model.buffers or ()):
        if buffer.offset <= 1:
            blobs.append(Blob(memoryview(b"" if buffer.data is None else buffer.data)))
            continue
        end = buffer.offset + buffer.size
        if end > len(content):
            raise damaged(name, f"it is cut short, at {len(content)} bytes of at least {end}")
        check = partial(_check_weight, name, index, next(expected, b"")) if notes else None
        blobs.append(Blob(content[buffer.offset : end], check))
    return Container(model, blobs, notes)
