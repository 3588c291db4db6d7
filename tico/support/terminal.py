"""Tables as text, and progress on a terminal."""

import io
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

_status: ContextVar[Status | None] = ContextVar("status", default=None)
_PARTS_OF_WRITING = "\u00a0\u200c\u200d\u202f\u3000"
"""Spaces and joiners that French, Persian, Japanese and emoji need, and that Python does not count as printable."""


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A line for each row, never wrapped, so that grep finds it whole. Empty without rows."""
    grid = Table(*columns, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        grid.add_row(*map(Text, row))  # as Text, brackets are not markup
    if not grid.row_count:
        return ""
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def printable(line: str) -> str:
    """For text from a file, since a terminal would obey an escape sequence in it."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() or c in _PARTS_OF_WRITING else ascii(c)[1:-1] for c in line)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Show a spinner on stderr if that is a terminal. Work inside names its steps with `doing`."""
    if not sys.stderr.isatty():
        yield
        return
    with Status(Text(activity), console=Console(file=sys.stderr)) as status:
        token = _status.set(status)
        try:
            yield
        finally:
            _status.reset(token)


def doing(activity: str) -> None:
    if (status := _status.get()) is not None:
        status.update(Text(activity))


class Heartbeat:
    """Progress of work that may take minutes: on the spinner if there is one, and else as a line now and then."""

    _SECONDS_BETWEEN_LINES = 20
    _PAUSE_SECONDS = 10

    def __init__(self, verb: str, subject: str = "") -> None:
        self._verb, self._subject = verb, subject
        self._last_beat = self._last_line = time.monotonic()

    def beat(self, subject: str | None = None) -> None:
        """Call it at least once a second while the work goes on."""
        self._subject, now = subject or self._subject, time.monotonic()
        if now - self._last_beat > self._PAUSE_SECONDS:  # new work starts after a pause
            self._last_line = now
        self._last_beat = now
        if _status.get() is not None:
            doing(f"{self._verb} {self._subject}")
        elif now - self._last_line >= self._SECONDS_BETWEEN_LINES:
            self._last_line = now
            print(f"tico: {self._verb} {self._subject}", file=sys.stderr, flush=True)
