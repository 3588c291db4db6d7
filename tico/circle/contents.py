"""Finding the flatbuffer, the metadata and the weights in a file's bytes, and holding them to their checksums."""

import mmap
import re
import struct
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from tico.circle.flat import Bytes, Flat, Table
from tico.circle.limits import within
from tico.circle.metadata import parse_notes
from tico.errors import FileFormatError, TicoWarning
from tico.ir import GraphError
from tico.ir.data import Blob
from tico.ir.ops.declare import expect
from tico.support.files import drop_pages

FORMAT_VERSION = 2
"""The newest that we read. A file is written with the lowest version that holds it."""
CIRCLE, TFLITE = b"CIR0", b"TFL3"

DESCRIPTION = "tt-export"
NOTES, CHECKSUMS = "tico", "tico.checksums"
DIGEST = 16
ALIGNMENT = 64
LENGTH = struct.Struct("<Q")
_BLOCK_BYTES = 128 << 20


@dataclass
class Contents:
    flat: Flat
    root: Table
    blobs: list[Blob]
    """One for each buffer."""
    notes: dict[str, Any] | None
    """Our metadata; None in another tool's file."""
    size: int
    """The file's size in bytes."""


def damaged(name: str, cause: str) -> FileFormatError:
    return FileFormatError(f"{name} is damaged: {cause}. Copy or export it again.")


def graph_digest(flat: memoryview, at: int) -> bytes:
    """The flatbuffer's checksum. It leaves out the identifier, and the checksum itself, which lies at `at`."""
    digest = xxhash.xxh3_128(flat[:4])
    digest.update(flat[8:at])
    digest.update(flat[at + DIGEST :])
    return digest.digest()


class _FileBlob(Blob):
    """Bytes that stay in the file."""

    def __init__(self, content: memoryview, where: Bytes, name: str, index: int, digest: bytes | None = None) -> None:
        def check(view: memoryview) -> None:
            found = xxhash.xxh3_128()
            for start in range(0, view.nbytes, _BLOCK_BYTES):
                found.update(block := view[start : start + _BLOCK_BYTES])
                if view.nbytes > _BLOCK_BYTES:  # of an embedding, few rows are read again
                    drop_pages(block)
            if found.digest() != digest:
                raise damaged(name, f"the checksum of the weight in buffer {index} does not match")

        self._file, self._name, self._end = content.obj, name, where.start + where.size
        expect(self._end <= len(content), f"it is cut short, at {len(content)} bytes of at least {self._end}")
        super().__init__(content[where.start : self._end], check if digest else None)

    def read(self) -> memoryview:
        # Touching a mapped page that the file no longer has would end the process.
        if isinstance(self._file, mmap.mmap) and self._file.size() < self._end:
            raise FileFormatError(f"{self._name} was cut short after it was opened. Open it again once it is whole.")
        return super().read()


def our_metadata(root: Table) -> tuple[Bytes, Bytes] | None:
    """Where the notes and the checksums lie. None for another tool's file."""
    within("subgraphs", len(root["metadata"]))
    found: dict[str, Bytes] = {}
    for entry in root["metadata"]:
        name, index = entry["name"], entry["buffer"]
        expect(index < len(root["buffers"]), f"its metadata is in buffer {index}, and there is none")
        if name in (NOTES, CHECKSUMS):
            expect(name not in found, f"it has the metadata {name} twice")
            found[name] = root["buffers"][index]["data"]
    # One flipped bit can hide one of the three marks of our files. To hide all, it has to hide the buffers too.
    if not found and root["description"] != DESCRIPTION:
        return None
    expect(NOTES in found, "its metadata is missing")
    expect(CHECKSUMS in found, "the checksums in its metadata are missing")
    return found[NOTES], found[CHECKSUMS]


def _part(content: memoryview, where: Bytes) -> memoryview:
    return content[where.start : where.start + where.size]


def _require_version(name: str, version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FileFormatError(
            f"{name} has the newer format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tt-export. If no newer release wrote it, it is damaged."
        )


def _checked_flatbuffer(content: memoryview, sums: Bytes) -> memoryview:
    """Copy the flatbuffer and check the copy, so that what was checked cannot change under the reader."""
    expect(sums.size > LENGTH.size and sums.size % DIGEST == LENGTH.size, "its checksums have a wrong length")
    (length,), at = LENGTH.unpack_from(content, sums.start), sums.start + LENGTH.size
    expect(length <= len(content), f"it is cut short, at {len(content)} bytes of at least {length}")
    expect(sums.start + sums.size <= length < 2**31, "the length in its checksums is wrong")
    flat = memoryview(bytes(content[:length]))
    expect(graph_digest(flat, at) == flat[at : at + DIGEST], "the checksum of its graph does not match")
    return flat


def _buffers(root: Table) -> list[tuple[Bytes, bool]]:
    """Where each buffer lies, and whether that is after the flatbuffer."""
    within("tensors", len(root["buffers"]))
    return [
        (Bytes(buffer["offset"], buffer["size"]), True) if buffer["offset"] > 1 else (buffer["data"], False)
        for buffer in root["buffers"]
    ]


def our_contents(flatbuffer: memoryview, name: str, weight: Callable[[Bytes, int, bytes], Blob]) -> Contents:
    """`weight` gives a buffer that lies after the flatbuffer, from its place, its index and its digest."""
    root = (flat := Flat(flatbuffer)).root()
    marks = our_metadata(root)
    assert marks is not None
    text, sums = (_part(flatbuffer, where) for where in marks)
    notes = parse_notes(bytes(text), lambda version: _require_version(name, version))
    buffers, digests = _buffers(root), _digests(sums)
    expect(len(digests) == sum(outside for _, outside in buffers), "its checksums are not one for each weight")
    blobs, end, expected = [], len(flatbuffer), iter(digests)
    for index, (where, outside) in enumerate(buffers):
        if outside:
            expect(where.start >= end, f"buffer {index} overlaps what lies before it")
            end = where.start + where.size
        blobs.append(weight(where, index, next(expected)) if outside else Blob(_part(flatbuffer, where)))
    return Contents(flat, root, blobs, notes, end)


def _digests(sums: memoryview) -> Sequence[bytes]:
    """The checksums of the weights."""
    return [bytes(sums[at : at + DIGEST]) for at in range(LENGTH.size + DIGEST, len(sums), DIGEST)]


def _was_quantized_elsewhere(content: memoryview, root: Table, notes: Bytes, sums: Bytes) -> bool:
    """LiteRT's quantiser copies our metadata into its new file. No single flipped bit gives all three signs of that."""
    if sums.size < LENGTH.size or b'"quantized"' in bytes(_part(content, notes)):
        return False
    (length,) = LENGTH.unpack_from(content, sums.start)
    with suppress(GraphError):
        end = next((buffer["offset"] for buffer in root["buffers"] if buffer["offset"] > 1), len(content))
        if not length <= end < length + ALIGNMENT:
            tables = (tensor["quantization"] for graph in root["subgraphs"] for tensor in graph["tensors"])
            return any(table and (table["scale"].size or table["details_type"]) for table in tables)
    return False


def read_contents(content: memoryview, name: str) -> Contents:
    root = (flat := Flat(content)).root()
    marks = our_metadata(root)
    if marks is not None and _was_quantized_elsewhere(content, root, *marks):
        message = f"Another tool has quantised {name} since its export, so it opens as LiteRT sees it"
        warnings.warn(f"{message}: with flat inputs and outputs, among which is any state.", TicoWarning, stacklevel=2)
        marks = None
    if marks is None:
        blobs: list[Blob] = [_FileBlob(content, where, name, i) for i, (where, _) in enumerate(_buffers(root))]
        return Contents(flat, root, blobs, None, len(content))
    # The version is read before the checksums, since a later version may compute those in another way.
    if version := re.match(rb'\s*{\s*"format"\s*:\s*(\d{1,9})', bytes(_part(content, marks[0])[:64])):
        _require_version(name, int(version[1]))
    flatbuffer = _checked_flatbuffer(content, marks[1])
    return our_contents(flatbuffer, name, lambda where, index, digest: _FileBlob(content, where, name, index, digest))
