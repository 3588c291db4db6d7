"""Reading the ledger, and finding a Program's calls that are outside it."""

from __future__ import annotations

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tico.program.ledger.kinds import kind_of
from tico.program.listing import format_source
from tico.program.steps import Program

FILE = Path(__file__).with_name("confirmed.tsv")


class Entry(NamedTuple):
    """A row of the file. The errors are relative L2 distances from the exact result, the worst of all the calls."""

    chip: str
    ttnn: str
    calls: int
    kernel_error: float
    emulator_error: float
    kind: str


@cache
def entries() -> list[Entry]:
    _, *rows = csv.reader(FILE.read_text(encoding="utf-8").splitlines(), delimiter="\t")
    return [Entry(chip, ttnn, int(calls), float(a), float(b), kind) for chip, ttnn, calls, a, b, kind in rows]


def unconfirmed(program: Program, arch: str, ttnn_version: str) -> list[dict[str, str]]:
    """The calls whose kind has not passed on that chip with that version of ttnn."""
    confirmed = {entry.kind for entry in entries() if (entry.chip, entry.ttnn) == (arch, ttnn_version)}
    return [
        {"function": call.function, "source": format_source(call.source), "kind": kind}
        for call in program.all_calls
        if (kind := kind_of(call)) is not None and kind not in confirmed
    ]
