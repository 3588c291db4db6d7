"""The line of the user's model that an fx node came from."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from traceback import FrameSummary, StackSummary, walk_stack
from unittest.mock import patch

import torch
from torch import fx

from tico.ir import Source
from tico.support.user_code import is_library, package_of

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*\n?(?!\s*File ")([^\n]*)')


@lru_cache(1024)
def _relative(file: str) -> str:
    """The path from the top of its package, so that an export does not depend on the folder that it was made in."""
    path = Path(file)
    root = next((parent for parent in path.parents if not (parent / "__init__.py").exists()), path.parent)
    return path.relative_to(root).as_posix()


def _frames(trace: str) -> list[tuple[str, str, str]]:
    frames = _FRAME.findall(trace)
    if nested := [place for place, frame in enumerate(frames) if frame[0].startswith("<eval_with_key")]:
        # torch runs a branch through code that it generates, some of it without a file.
        frames[nested[0] :] = [frame for frame in frames[nested[0] :] if frame[0] != "<string>"]
    return [frame for frame in frames if not is_library(frame[0])] or [f for f in frames if f[0].endswith(".py")]


@lru_cache(4096)
def _innermost(trace: str) -> tuple[str, int, str]:
    if not (frames := _frames(trace)):
        return "", 0, ""
    file, line, text = frames[-1]
    return _relative(file), int(line), text.strip()


def _models_frames(_: object, stack: StackSummary) -> StackSummary:
    inside = dropwhile(lambda frame: frame.name != "forward", stack)
    return StackSummary.from_list([f for f in inside if f.name == "forward" or not is_library(f.filename)])


class _Stack:
    """Stands in for torch's CapturedTraceback, which for every node looks up the text of some hundred frames."""

    @classmethod
    def extract(cls, **_: object) -> "_Stack":
        return cls()

    def summary(self) -> StackSummary:
        places = [(frame.f_code, line) for frame, line in walk_stack(sys._getframe())]
        return StackSummary.from_list(
            [
                FrameSummary(code.co_filename, line, code.co_name, lookup_line=False)
                for code, line in reversed(places)
                if code.co_name == "forward" or not is_library(code.co_filename)
            ]
        )


@contextmanager
def exact_lines() -> Iterator[None]:
    """While it lasts, a capture also records the functions that `forward` calls. torch keeps only `forward` itself."""
    with (
        patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", _models_frames, create=True),
        patch.object(fx.proxy, "CapturedTraceback", _Stack, create=True),
    ):
        yield


def operator_name(target: object) -> str:
    return str(target) if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", str(target))


def package_behind(node: fx.Node) -> str:
    """The installed package, if any, that has the line of `source_of`."""
    frames = _frames(node.meta.get("stack_trace") or "")
    return package_of(frames[-1][0]) if frames else ""


def source_of(node: fx.Node) -> Source:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    path = modules[-1][0] if modules else ""
    return Source(*_innermost(node.meta.get("stack_trace") or ""), path, operator_name(node.target))
