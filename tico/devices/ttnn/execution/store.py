"""The weights and the state that a session keeps on its device, for all its Programs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from typing import Any
from weakref import WeakValueDictionary

from tico.devices.ttnn.device import Device, Handle
from tico.devices.ttnn.execution.transfers import to_device
from tico.errors import DeviceError
from tico.program.per_chip import each
from tico.program.steps import Call, State, Weight
from tico.support.heap import trim_heap

Watcher = Callable[[Call, Callable[[Any], Any], Callable[[], None]], None]
"""Gets each call, a function that copies a live tensor to the host, and a function that makes the call."""

_TRIM_BYTES = 8 << 20
_LARGE_BYTES = 4 << 20


@dataclass
class Kept:
    """Something on the device that lives for as long as a Program holds this object."""

    recipe: Any  # keeps alive what the key names by identity
    content: Any = None


class Store:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._upload_weight = device.weight_uploader()
        self._kept: WeakValueDictionary[Hashable, Kept] = WeakValueDictionary()
        self._states: dict[str, tuple[State, Handle]] = {}
        self._scratch: dict[Hashable, Handle] | None = None
        self._untrimmed = 0
        self.is_torn = False
        """Whether a failure may have left the states partly changed."""
        self.state_written = Event()
        """Set just before a run first changes a state."""
        self.watcher: Watcher | None = None

    def place(self, key: Hashable, recipe: Any) -> Kept:
        """The place for `key`, whose content is None until its first user fills it."""
        return self._kept.setdefault(key, Kept(recipe))

    def weight(self, weight: Weight) -> Kept:
        kept = self.place((weight.key, weight.tensor.spec), weight)
        if kept.content is None:
            kept.content = self.upload(weight)
        return kept

    def upload(self, weight: Weight) -> Handle:
        spec = weight.tensor.spec
        name = getattr(weight.tensor.value, "name", "")
        label = f"The constant {name!r}" if name else "A constant of the model"
        with self.device.beside_traces():
            tensor = self._upload_weight(weight, lambda: each(to_device, weight.make(), spec, label))
        self._untrimmed += spec.nbytes
        if self._untrimmed > _TRIM_BYTES:
            self._untrimmed = 0
            trim_heap()
        return tensor

    def state(self, state: State) -> Handle:
        spec = state.tensor.spec
        if self._scratch is not None:
            key = spec if spec.nbytes > _LARGE_BYTES else state.name
            if key not in self._scratch:
                self._scratch[key] = self._started(state)
            return self._scratch[key]
        if state.name not in self._states:
            self._states[state.name] = state, self._started(state)
        first, handle = self._states[state.name]
        if first.tensor.spec != spec:
            raise DeviceError(f"Two Programs keep the state {state.name!r} differently: {first.tensor.spec}; {spec}.")
        return handle

    def reset(self) -> None:
        self.is_torn = bool(self._states)
        # In place, because Programs and traces hold on to the buffers.
        for state, handle in self._states.values():
            self._started(state, handle)
        self.is_torn = False

    @contextmanager
    def with_scratch_states(self) -> Iterator[None]:
        """An Executor that is made in the block leaves the states alone, and its numbers mean nothing.

        It gets buffers of its own. Large states of one spec share one, as the layers of a cache do.
        """
        self._scratch = {} if self.device.gives_numbers else None
        try:
            yield
        finally:
            self._scratch = None

    def clear(self) -> None:
        for kept in list(self._kept.values()):
            kept.content = None
        self._states.clear()

    def _started(self, state: State, handle: Handle | None = None) -> Handle:
        """The state's first value, in `handle` or in a new buffer."""
        data, spec, device = state.initial(), state.tensor.spec, self.device
        if spec.nbytes > _LARGE_BYTES and not any(data.stride()) and not data[(0,) * data.ndim]:
            with device.beside_traces():
                return device.zeros(spec, handle)
        data = to_device(data, spec, f"The buffer {state.name!r}")
        if handle is not None:
            device.write(data, spec, handle)
            return handle
        with device.beside_traces():
            return device.upload(data, spec)
