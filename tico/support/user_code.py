"""Telling the user's own code from that of libraries, so that a message points at a line that they can change."""

import sysconfig
import traceback
from functools import lru_cache
from pathlib import Path

import torch

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_STANDARD = Path(sysconfig.get_paths()["stdlib"])


@lru_cache(1024)
def is_library(file: str) -> bool:
    """Whether a file is torch's, Python's or ours, and so not what a user would look at."""
    path = Path(file)
    if file.startswith(("<eval_with_key", "<frozen")) or any(path.is_relative_to(root) for root in _LIBRARIES):
        return True
    return path.is_relative_to(_STANDARD) and not {"site-packages", "dist-packages"} & set(path.parts)


def package_of(file: str) -> str:
    """The installed package that a file belongs to, if any. The user cannot be asked to change such a file."""
    parts = Path(file).parts
    inside = [at + 1 for at, part in enumerate(parts[:-1]) if part in ("site-packages", "dist-packages")]
    if inside:
        return parts[inside[-1]].removesuffix(".py")
    return "torch" if Path(file).is_relative_to(_LIBRARIES[0]) else ""


def library_advice(package: str) -> str:
    return (
        f"For the code in {package}, try the layer's other settings, put a module of your own in its place, "
        "or export the parts of the model around it."
    )


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if frame.line]  # `eval` leaves no text


def package_at_fault(error: BaseException) -> str:
    """The installed package, if any, that has the last line of the model that ran. torch's layers count."""
    files = [frame.filename for frame in _frames(error) if not is_library(frame.filename) or frame.name == "forward"]
    return package_of(files[-1]) if files else ""


def user_line(error: BaseException) -> str:
    """The last line of the user's own code that ran, and of a package that it called, to add to a message."""
    frames = [frame for frame in _frames(error) if not is_library(frame.filename)]
    own = [frame for frame in frames if not package_of(frame.filename)]
    shown = own[-1:] + [frame for frame in frames[-1:] if frame not in own]
    return "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in shown)


def cause_of(error: BaseException) -> str:
    """The error's type and the start of its message, which from torch may run to pages."""
    return f"{type(error).__name__}: " + "\n".join(str(error).strip().splitlines()[:12])
