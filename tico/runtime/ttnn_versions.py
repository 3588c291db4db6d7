"""The versions of ttnn that are tested, and how the simulators' older ones differ from the current one."""

from __future__ import annotations

from tico.lowering.program import Call

CURRENT = "0.81.1"
OLD = ("0.60.1", "0.63.0")
TESTED = (CURRENT, *OLD)


def adapted(call: Call, version: str) -> Call:
    return call
