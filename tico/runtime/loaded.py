"""A model on a device, as the rest of tt-export uses it. The Session is its public face."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from tico.devices.backend import Observer, Options, Runner
from tico.devices.registry import DEVICES
from tico.errors import DeviceError, InputError
from tico.ir import Entry, Model
from tico.ir.dims import is_static
from tico.runtime.choice import checked_options, choose_device, open_backend
from tico.runtime.inputs import graph_for, sizes_of

_CACHED_SHAPES = 16

_shape_and_dtype = attrgetter("shape", "dtype")

_Key = tuple[Any, ...]
"""An entry point's id, and the type of each input."""


class LoadedModel:
    """It keeps a Runner for each of the latest shapes. `options` are those of `tico.load`."""

    def __init__(self, model: Model, device: str, **options: Any) -> None:
        checked = checked_options(model, **options)
        self.model = model
        self.device = choose_device(device)
        self.capabilities = DEVICES[self.device]
        self.lock = threading.RLock()
        self.state_changes = 0
        """Counts the calls and resets that may have changed the state."""
        self.most_shapes = _CACHED_SHAPES
        """How many Runners it keeps. A pipeline raises this to the number of its buckets."""
        self.is_closed = False
        self._lost_in_fork = ""
        """In a forked child that cannot use the session, why."""
        self.repeated: tuple[list[Any], Runner] | None = None
        """The Session's note of its last call. It is dropped whenever that Runner may have been closed."""
        self._runners: OrderedDict[_Key, tuple[Runner, dict[str, int]]] = OrderedDict()
        """Each with the sizes of its dynamic dimensions. Inputs whose key is here have been checked."""
        self.backend = open_backend(self.device, model, checked)
        try:
            for entry in reversed(model.entries.values()):  # the first last, so that `report` tells of it
                if all(is_static(value.shape) for value in entry.graph.inputs):
                    self.prepare(entry)
        except BaseException:
            self.close()
            raise
        _loaded.add(self)

    @property
    def options(self) -> Options:
        return self.backend.options

    @property
    def precisions(self) -> list[str]:
        """The formats in use. A device that runs no Program computes in the file's own dtypes."""
        return list(dict.fromkeys(self.options.formats.values())) if self.capabilities.runs_programs else []

    def entry(self, name: str | None) -> Entry:
        entries = self.model.entries
        if name is not None and name not in tuple(entries):
            raise InputError(f"The model has no entry point {name!r}. It has: {', '.join(entries)}.")
        return self.model.main if name is None else entries[name]

    def prepare(self, entry: Entry) -> Runner:
        """For an entry with fixed sizes. It need not be the model's own, but then the caller keeps it alive."""
        with self.lock:
            self._require_open()
            self.repeated, key = None, _key_of_saved_shapes(entry)
            return (self._runners.get(key) or self._prepare(entry, key, {}))[0]

    def run(self, entry: Entry, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        """From the inputs of the entry's Graph to its outputs."""
        with self.lock:
            return self.or_undo(self.runner_for(entry, inputs)[0], inputs, observer)

    def runner_for(self, entry: Entry, inputs: Sequence[Tensor]) -> tuple[Runner, dict[str, int]]:
        """With the sizes of the dynamic dimensions. The caller holds the lock."""
        self._require_open()
        self.repeated = None
        key = (id(entry), *map(_shape_and_dtype, inputs))
        if (known := self._runners.get(key)) is None:
            return self._prepare(entry, key, sizes_of(entry, inputs))
        self._runners.move_to_end(key)
        return known

    def or_undo(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do work that may change the state, and have the device put the state back if it fails."""
        self.state_changes += 1
        self.backend.begin()
        try:
            return work(*args)
        except BaseException:
            self.backend.undo()
            raise

    def latest_runner(self, entry: str | None = None) -> Runner:
        wanted = None if entry is None else id(self.entry(entry))
        runners = [runner for key, (runner, _) in self._runners.items() if wanted in (None, key[0])]
        if not runners:
            raise InputError(
                "The model has dynamic dimensions, so there is nothing to report until it has been called."
            )
        return runners[-1]

    def report(self, entry: str | None = None) -> dict[str, Any]:
        with self.lock:
            return {"device": self.device, **self.latest_runner(entry).report()}

    def reset(self) -> None:
        with self.lock:
            self._require_open()
            self.state_changes += 1
            self.backend.reset()

    def close(self) -> None:
        with self.lock:
            if self.is_closed:
                return
            self.is_closed, self.repeated = True, None
            try:
                for runner, _ in self._runners.values():
                    runner.close()
            finally:
                self.backend.close()

    def __enter__(self) -> LoadedModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def after_fork(self) -> None:
        """The child has only the thread that forked, so any other would hold the lock for ever."""
        was_busy, self.lock, self.repeated = not self.lock.acquire(blocking=False), threading.RLock(), None
        if not self.capabilities.survives_fork:
            self._lost_in_fork = f'the {self.device} device stays with the parent. Start it by the "spawn" method'
        elif was_busy and (self.model.state or self.capabilities.runs_programs):
            self._lost_in_fork = "another thread was in a call at the time. Call tico.load() again"
        self.is_closed |= bool(self._lost_in_fork)
        self.backend.after_fork()

    def _require_open(self) -> None:
        if self._lost_in_fork:
            raise DeviceError(f"This process was forked after the session was opened, and {self._lost_in_fork}.")
        if self.is_closed:
            raise InputError("The session is closed. Open another with tico.load().")

    def _prepare(self, entry: Entry, key: _Key, sizes: dict[str, int]) -> tuple[Runner, dict[str, int]]:
        if len(self._runners) >= self.most_shapes:
            self._runners.popitem(last=False)[1][0].close()
        self._runners[key] = self.backend.prepare(graph_for(entry, sizes)), sizes
        return self._runners[key]


_loaded: weakref.WeakSet[LoadedModel] = weakref.WeakSet()


def _after_fork() -> None:
    inherited = [loaded for loaded in _loaded if not loaded.is_closed]
    for loaded in inherited:
        loaded.after_fork()
    if inherited and torch.get_num_threads() > 1:
        torch.set_num_threads(1)  # as a DataLoader's workers do: OpenMP would wait for the parent's threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _key_of_saved_shapes(entry: Entry) -> _Key:
    return (id(entry), *((value.shape, value.dtype.to_torch()) for value in entry.graph.inputs))
