"""A folder of files by key, bounded in size, that several processes may share. It needs no lock.

An entry is its content, and then a checksum of that and of its key. It appears whole, by a rename, and never changes.
"""

from __future__ import annotations

import math
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from tico.errors import InputError

FOLDER_VARIABLE, SIZE_VARIABLE = "TT_EXPORT_CACHE", "TT_EXPORT_CACHE_GB"

_DEFAULT_GB = 20
_LEFT_FREE = 1 << 30  # of the disk, for the user's own files
_CHECKSUM_BYTES = 16
_SUFFIX = ".tensorbin"  # ttnn takes no other
# Drafts too, so that those of a killed process go in their turn. No other file is ever removed.
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?" + re.escape(_SUFFIX))


class Damaged(Exception):
    """An entry is not what was written under its key."""


def cache_folder() -> Path | None:
    """The folder for all that we keep between runs, unless the environment asks for none."""
    chosen = os.environ.get(FOLDER_VARIABLE, "")
    if chosen.lower() == "off":
        return None
    if not chosen:
        base = os.environ.get("XDG_CACHE_HOME", "")
        chosen = os.path.join(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "tt-export")
        if not os.path.isabs(chosen):  # a user without a home
            return None
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def configured() -> DiskCache | None:
    """The cache of weights that the environment asks for."""
    folder = cache_folder()
    return None if folder is None else DiskCache(folder / "weights", _limit())


def _limit() -> int:
    text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= (limit := float(text) * 1e9) < math.inf:
            return int(limit)
    raise InputError(f"{SIZE_VARIABLE} is {text!r}. Give a number of gigabytes, as {_DEFAULT_GB}, or unset it.")


class DiskCache:
    """Keys are 64 hexadecimal digits."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self._used: set[Path] = set()
        self._total = math.inf  # as last counted, with what has been added since

    def find(self, key: str) -> Path | None:
        """The entry's file, with its checksum checked. Raises Damaged, having removed it."""
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                is_whole = _checksum(key, file, os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES) == file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path) if is_whole else path.unlink()
        if not is_whole:
            raise Damaged(path)
        self._used.add(path)
        return path

    def add(self, key: str, size: int, write: Callable[[Path], None]) -> None:
        """`write` fills a file with about `size` bytes, unless the bound leaves no room. Raises OSError."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self._make_room(size):
            return
        if shutil.disk_usage(self.folder).free < size + _LEFT_FREE:
            raise OSError("its disk is nearly full")
        draft = self._path(f"{key}.{secrets.token_hex(8)}")
        try:
            draft.touch(0o600, exist_ok=False)
            write(draft)
            with open(draft, "rb+") as file:
                file.write(_checksum(key, file, os.fstat(file.fileno()).st_size))
                self._total += file.tell()
            # No fsync: what a power cut leaves fails its checksum.
            self._used.add(draft.replace(self._path(key)))
        except FileNotFoundError:
            pass  # another process needed the room
        finally:
            draft.unlink(missing_ok=True)

    def entries(self) -> dict[Path, int]:
        """Each file's size, the longest unused first."""
        found = []
        with suppress(OSError):
            for path in self.folder.iterdir():
                with suppress(OSError):  # another process may have removed it
                    if _OURS.fullmatch(path.name) and path.is_file():
                        status = path.stat()
                        found.append((status.st_mtime_ns, path, status.st_size))
        return {path: size for _, path, size in sorted(found)}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"

    def _make_room(self, size: int) -> bool:
        """What this object has used stays, or a model larger than the bound would push out its own weights."""
        if self._total + size <= self.limit:
            return True
        entries = self.entries()
        self._total = sum(entries.values())
        fits = sum(entries.get(path, 0) for path in self._used) + size <= self.limit
        for path, freed in entries.items():
            if self._total + size * fits > self.limit and path not in self._used:
                path.unlink(missing_ok=True)
                self._total -= freed
        return fits


def _checksum(key: str, file: BinaryIO, length: int) -> bytes:
    """Of the key and the file's next `length` bytes."""
    checksum = xxhash.xxh3_128(key.encode())
    while length > 0 and (chunk := file.read(min(length, 1 << 18))):
        checksum.update(chunk)
        length -= len(chunk)
    return checksum.digest()
