"""What ttnn has refused during a run, although the declarations allowed it. The next lowering avoids it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tico.ir import Node
from tico.program.calls import Refused
from tico.program.steps import Call


class Refusals:
    """Nodes are known by what they compute, so one entry serves every copy of a Graph and every layer that is alike."""

    def __init__(self) -> None:
        self._refusals: dict[Hashable, Refused] = {}

    def add(self, call: Call, reason: str) -> bool:
        """Whether lowering again would now leave `call` out."""
        if call.node is None or self.of(call.node) is not None:
            return False
        refusal = self._refusals[_signature(call.node)] = Refused(f"{call.function} was refused when it ran: {reason}")
        refusal.call = replace(call, results=())
        return True

    def of(self, node: Node) -> Refused | None:
        return self._refusals.get(_signature(node)) if self._refusals else None


def _signature(node: Node) -> Hashable:
    return node.op, repr(node.attrs), str(node.source), *(x.type for x in (*node.inputs, *node.outputs))
