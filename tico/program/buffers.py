"""Which tensors of a Program may lie in one buffer. The verifier alone works this out again, to check its users."""

from __future__ import annotations

from collections.abc import Iterable

from tico.program.calls.table import shared_operand, written_operand
from tico.program.steps import Call, DeviceTensor


class Buffers:
    """A buffer is known by its owner: the tensor that it was allocated for, of which the others may be views."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self._owners: dict[DeviceTensor, DeviceTensor] = {}
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> DeviceTensor | None:
        """Take in the next call. Returns the operand whose buffer its result may share."""
        if (shared := shared_operand(call)) is not None:
            self._owners[call.results[0]] = self.owner(shared)
        return shared

    def owner(self, tensor: DeviceTensor) -> DeviceTensor:
        return self._owners.get(tensor, tensor)


def stays_in_place(call: Call) -> bool:
    """A move to another memory may turn out to be a view, but an estimate counts it as the copy that it usually is."""
    shared = shared_operand(call)
    return shared is not None and shared.memory is call.results[0].memory


def is_view(call: Call) -> bool:
    return stays_in_place(call) and written_operand(call) is None
