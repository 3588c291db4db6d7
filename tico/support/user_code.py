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


def user_line(error: BaseException) -> str:
    """The last line of the user's own code that ran, as a line to add to a message, if there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library(frame.filename)]
    frames = [frame for frame in frames if frame.line]  # code from `eval` has no text to show
    return f"\n  {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def cause_of(error: BaseException) -> str:
    """The error's type and the start of its message, which from torch may run to pages."""
    return f"{type(error).__name__}: " + "\n".join(str(error).strip().splitlines()[:12])
