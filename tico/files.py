"""Opening and writing files, with errors that name the cause."""

import mmap
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tico.errors import InputError

PathLike = str | os.PathLike[str]


def map_file(path: PathLike) -> memoryview:
    """The file's bytes, read only as they are used."""
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return memoryview(file.read())
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InputError(f"Cannot read {os.fspath(path)}: {error.strerror}. Check the path.") from error


def refuse_overwriting(output: str, inputs: Iterable[str | None]) -> None:
    for path in inputs:
        if path and os.path.exists(path) and os.path.exists(output) and os.path.samefile(path, output):
            raise InputError(f"{output} is also an input, and would be lost. Choose another name for the output.")


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """A new file beside `path` that takes its place if the block ends well, and is removed otherwise."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {os.fspath(path)}: it is a folder or a device. Name a file.")
        draft.touch(exist_ok=False)
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise InputError(
            f"Cannot write {os.fspath(path)}: {error.strerror}. Choose a folder that exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """Write a file whole or not at all."""
    with staged(path) as draft, open(draft, "wb") as file:
        yield file
