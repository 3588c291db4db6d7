"""Which lines of a model ran, and what each does with an attribute or a variable, going by its name in the bytecode."""

import dis
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from tico.support.user_code import is_library

Line = tuple[CodeType, int]

_ADDERS = ("append", "appendleft", "extend", "insert", "add", "update")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST")  # the last for getattr(self, "name")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_AFTER_A_KEY = ("STORE_SUBSCR", "COPY", "DUP_TOP_TWO")


class _Use(Enum):
    OVERWRITES = auto()
    UPDATES = auto()
    """As `self.calls += 1` and `self.maps.append(x)` do: the old value goes nowhere but into the new one."""
    READS = auto()


@contextmanager
def lines_run() -> Iterator[dict[Line, None]]:
    """Collects the model's lines, in the order in which each first runs."""
    lines: dict[Line, None] = {}

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            lines[frame.f_code, frame.f_lineno] = None
        return None if is_library(frame.f_code.co_filename) else trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


@lru_cache(256)
def _instructions(code: CodeType, _file: str) -> dict[int | None, list[dis.Instruction]]:
    """By line. The file is part of the key, since code from two files can compare as equal."""
    starts, line, found = dict(dis.findlinestarts(code)), None, defaultdict(list)
    for instruction in dis.get_instructions(code):
        found[line := starts.get(instruction.offset, line)].append(instruction)
    return found


def _is_subscripted_target(following: list[dis.Instruction]) -> bool:
    """Whether the value that was just loaded is `table` in `table[key] = ...` or `table[key] += ...`."""
    key = list(takewhile(lambda step: step.opname.startswith("LOAD_"), following))
    return bool(key) and any(step.opname in _AFTER_A_KEY for step in following[len(key) : len(key) + 1])


def _use(line: Line, name: str) -> _Use | None:
    steps = _instructions(line[0], line[0].co_filename)[line[1]]
    loads = [at for at, step in enumerate(steps) if step.opname in _LOADS and step.argval == name]
    stores = [at for at, step in enumerate(steps) if step.opname.startswith("STORE_")]
    own = [at for at in stores if steps[at].opname in _STORES and steps[at].argval == name]
    if own and (not loads or own[0] < loads[0]):
        return _Use.OVERWRITES
    if not loads:
        return None
    if any(step.argval in _ADDERS for step in steps[loads[0] + 1 : loads[0] + 2]):
        return _Use.UPDATES if len(loads) == 1 else _Use.READS
    is_stored_back = len(stores) == 1 and loads[-1] < stores[0]
    is_target = own or _is_subscripted_target(steps[loads[-1] + 1 :])
    is_tested = any("_IF_" in step.opname for step in steps)
    return _Use.UPDATES if is_stored_back and is_target and not is_tested else _Use.READS


def is_read(lines: dict[Line, None], name: str) -> bool:
    """Whether these lines do anything with the value that they found under this name, other than update it."""
    uses = [use for line in lines if (use := _use(line, name))]
    return _Use.READS in uses and uses[0] is not _Use.OVERWRITES


def line_of(lines: dict[Line, None], name: str) -> str:
    """The line that is likeliest to change it, to add to a message."""

    def rank(line: Line) -> tuple[bool, bool]:
        steps = _instructions(line[0], line[0].co_filename)[line[1]]
        is_stored = any(step.opname in _STORES and step.argval == name for step in steps)
        return is_stored or _use(line, name) is _Use.UPDATES, _use(line, name) is not None

    if not lines:
        return ""
    code, number = max(lines, key=rank)
    return f"\n  {code.co_filename}:{number}: {linecache.getline(code.co_filename, number).strip()}".rstrip(": ")
