"""Opening and writing files, with errors that name the cause."""

import errno
import mmap
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from tico.errors import InputError, TicoError

PathLike = str | os.PathLike[str]

_FIXES = {
    errno.ENOENT: "Its folder does not exist: make it first.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room, or choose another disk."),
}
_group: ContextVar[tuple[ExitStack, list[tuple[str, Path]]] | None] = ContextVar("group", default=None)


def _name(path: PathLike) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)) or not name:
        raise InputError(f"Expected the path of a file, got {path!r:.80}.")
    return name


def map_file(path: PathLike) -> memoryview:
    """The file's bytes, read only as they are used."""
    name = _name(path)
    try:
        with open(name, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode):  # it may never end
                raise InputError(f"Cannot read {name}: it is a device. Name a file.")
            if not status.st_size:
                return memoryview(file.read())
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from error


def drop_pages(view: memoryview) -> None:
    """Drop a part of a mapped file from memory. It comes back from the file if anything reads it again."""
    import numpy as np

    if view.readonly and isinstance(view.obj, mmap.mmap) and view.nbytes:
        start, base = (np.frombuffer(buffer, np.uint8).ctypes.data for buffer in (view, view.obj))
        before = (start - base) % mmap.PAGESIZE
        with suppress(AttributeError, OSError):
            view.obj.madvise(mmap.MADV_DONTNEED, start - base - before, view.nbytes + before)


def start_of(path: PathLike) -> bytes:
    """A file's first bytes, which tell its format. An empty file and a Git LFS pointer are refused."""
    start = bytes(map_file(path)[:32])
    if not start:
        raise InputError(f"{path} is empty. Copy or save it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Run `git lfs pull` to get the file itself.")
    return start


def refuse_overwriting(output: PathLike, inputs: Iterable[PathLike | None]) -> None:
    for path in inputs:
        if path and os.path.exists(path) and os.path.exists(output) and os.path.samefile(path, output):
            raise InputError(f"{output} is also an input, and would be lost. Choose another name for the output.")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except TicoError:
        raise
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it under its own
        if not isinstance(cause, OSError):
            raise
        fix = _FIXES.get(cause.errno or 0, "Choose a folder that exists, is writable and has room.")
        raise InputError(f"Cannot write {name}: {cause.strerror or cause}. {fix}") from error


@contextmanager
def _draft_for(name: str) -> Iterator[Path]:
    """A path in a hidden folder beside the target. A file that is made there gets the usual permissions."""
    if not os.path.basename(name) or (os.path.exists(name) and not os.path.isfile(name)):
        raise InputError(f"Cannot write {name}: it is a folder or a device. Name a file.")
    if os.path.exists(name) and not os.access(name, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise InputError(f"Cannot write {name}: it is read-only. Choose another name, or make it writable.")
    target = Path(os.path.realpath(name))  # a symbolic link is written through
    with suppress(FileNotFoundError):
        target.stat()  # it raises for a loop of links, and for a name that is too long
    with tempfile.TemporaryDirectory(
        ".part", f".{target.name[:50]}.", target.parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder, target.name)


def _finish(draft: Path, name: str) -> None:
    """Do all that can fail for lack of room, and take on the owner and permissions of the file to be replaced."""
    with open(draft, "rb+") as file:
        os.fsync(file.fileno())
    with suppress(OSError):  # there is no earlier file, the file system has no permissions, or we may not give it away
        earlier = os.stat(name)
        draft.chmod(earlier.st_mode & 0o777)
        os.chown(draft, -1, earlier.st_gid)
        os.chown(draft, earlier.st_uid, -1)


def _publish(draft: Path) -> None:
    os.replace(draft, draft.parent.with_name(draft.name))


def require_writable(path: PathLike) -> None:
    """Fail before the long work whose result goes to `path`, and not after it."""
    with _explained(name := _name(path)), _draft_for(name):
        pass


@contextmanager
def together() -> Iterator[None]:
    """Files that are written inside take their places only once all of them are whole."""
    if _group.get() is not None:
        yield
        return
    finished: list[tuple[str, Path]] = []
    with ExitStack() as drafts:
        token = _group.set((drafts, finished))
        try:
            yield
        finally:
            _group.reset(token)
        for name, draft in finished:
            with _explained(name):
                _publish(draft)


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` if the block ends well, and is removed otherwise."""
    name, group = _name(path), _group.get()
    with _explained(name), ExitStack() as alone:
        draft = (alone if group is None else group[0]).enter_context(_draft_for(name))
        yield draft
        _finish(draft, name)
        if group is None:
            _publish(draft)
        else:
            group[1].append((name, draft))


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """Write a file whole or not at all."""
    with staged(path) as draft, open(draft, "wb") as file:
        yield file
