"""The weights and the state that a session keeps on its device, for all its Programs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from tico.errors import DeviceError
from tico.lowering.program import State, Weight
from tico.lowering.shards import each, on_chip
from tico.runtime.device import Device, Handle
from tico.runtime.transfers import to_device


@dataclass
class Kept:
    """Something on the device that lives for as long as a Program holds this object."""

    recipe: Any  # keeps alive what the key names by identity
    content: Any = None


class Store:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._kept: WeakValueDictionary[Hashable, Kept] = WeakValueDictionary()
        self._states: dict[str, tuple[State, Handle]] = {}

    def place(self, key: Hashable, recipe: Any) -> Kept:
        """The place for `key`, whose content is None until its first user fills it."""
        return self._kept.setdefault(key, Kept(recipe))

    def weight(self, weight: Weight) -> Kept:
        kept = self.place((weight.key, weight.tensor.spec), weight)
        if kept.content is None:
            kept.content = self.upload(weight)
        return kept

    def upload(self, weight: Weight) -> Handle:
        self.device.generation += 1
        spec = weight.tensor.spec
        name = getattr(weight.tensor.value, "name", "")
        data = each(to_device, weight.make(), spec, f"The constant {name!r}" if name else "A constant of the model")
        return self.device.upload(data, spec)

    def state(self, state: State) -> Handle:
        spec = state.tensor.spec
        if state.name not in self._states:
            self.device.generation += 1
            self._states[state.name] = state, self.device.upload(self._initial(state), spec)
        first, handle = self._states[state.name]
        if first.tensor.spec != spec:
            raise DeviceError(f"Two Programs keep the state {state.name!r} differently: {first.tensor.spec}; {spec}.")
        return handle

    def reset(self) -> None:
        # In place, because Programs and traces hold on to the buffers.
        for state, handle in self._states.values():
            self.device.write(self._initial(state), state.tensor.spec, handle)

    def snapshot(self) -> dict[str, Any]:
        return {name: on_chip(self.device.download(handle), 0) for name, (_, handle) in self._states.items()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        for name, (state, handle) in self._states.items():
            spec = state.tensor.spec
            data = snapshot[name] if spec.dtype.is_float else snapshot[name].long()
            self.device.write(to_device(data, spec, name), spec, handle)

    def clear(self) -> None:
        for kept in list(self._kept.values()):
            kept.content = None
        self._states.clear()

    @staticmethod
    def _initial(state: State) -> Any:
        return to_device(state.initial(), state.tensor.spec, f"The buffer {state.name!r}")
