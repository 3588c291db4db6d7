"""`tico.load` and the Session: a model on a device, called like the module that it came from."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tico.circle_model import CircleModel, open_model
from tico.errors import InputError
from tico.ir import Entry, Model, Tree
from tico.ir.dims import is_static, substitute
from tico.precision import DEFAULT, Precision
from tico.runtime.backend import Observer, Options, Runner
from tico.runtime.choice import checked_options, choose_device, open_backend
from tico.runtime.inputs import as_tensor, check_written_inputs, describe, graph_for, sizes_of
from tico.runtime.structure import binder, flatten, unflatten
from tico.support.arguments import as_call
from tico.support.files import PathLike

_CACHED_SHAPES = 16

_shape_and_dtype = attrgetter("shape", "dtype")
_traits = attrgetter("__class__", "is_cpu", "layout", "requires_grad", "shape", "dtype")

_Key = tuple[Any, ...]
"""An entry point's id, and the type of each input."""


def load(
    path_or_model: PathLike | CircleModel,
    device: str = "auto",
    precision: Precision = DEFAULT,
    fallback: bool = True,
    arch: str | None = None,
    mesh: tuple[int, int] | None = None,
    trace: bool = False,
    timeout: float | None = None,
    *,
    parallel: str = "data",
    device_id: int | None = None,
) -> Session:
    """Open a model on a device. Use the session in a `with` block, or close it.

    Args:
        device: `cpu`, `litert`, `emulator`, `mock`, `simulator`, `ttnn`, or `auto` for a card if there is one and
            else `cpu`.
        precision: The number format on the four ttnn devices: `fp32`, `bf16`, `bfp8` or `bfp4`, or a mapping from
            module paths to those, where "" is the whole model. Left out, it is the choice that the file stores, if
            any; `auto` insists on that. `cpu` computes in the file's own dtypes.
        fallback: With False, refuse a model that needs the host for some operator, or on `litert` a call that
            needs `cpu`.
        arch: `wormhole` or `blackhole`, for `emulator`, `mock` and `simulator`. A card tells its own.
        mesh: The rows and columns of chips.
        trace: Capture the ttnn calls once, and replay them.
        timeout: Seconds after which a stuck run, or the opening of a card, ends with an error.
        parallel: What a mesh splits over its chips: the batch (`data`) or the weights (`tensor`).
        device_id: The card that `ttnn` takes, counted from 0. It leaves the others to other processes.
    """
    model = open_model(path_or_model)
    options = checked_options(
        model,
        precision,
        fallback=fallback,
        arch=arch,
        mesh=mesh,
        trace=trace,
        timeout=timeout,
        parallel=parallel,
        device_id=device_id,
    )
    return Session(model, choose_device(device), options)


class Session:
    """Made by `tico.load`. Calls from several threads take turns."""

    def __init__(self, model: Model, device: str, options: Options) -> None:
        self.device = device
        """The device that it runs on; never `auto`."""
        self._model = model
        self._options = options
        self._lock = threading.RLock()
        self._runners: OrderedDict[_Key, tuple[Runner, dict[str, int]]] = OrderedDict()
        """Each with the sizes of its dynamic dimensions. Inputs whose key is here have been checked."""
        self._repeated: tuple[list[Any], Runner] | None = None
        """The last call, if it was of plain tensors and changed nothing. One more like it needs no other check."""
        self._main = model.main
        self._binders = {id(entry): binder(entry) for entry in model.entries.values()}
        self._state_changes = 0
        """Counts the calls and resets that may have changed the state."""
        self._closed = False
        self._backend = open_backend(device, model, options)
        try:
            for entry in reversed(model.entries.values()):  # the first last, so that `report` tells of it
                if all(is_static(value.shape) for value in entry.graph.inputs):
                    self._prepare(entry, _key_of_saved_shapes(entry), {})
        except BaseException:
            self.close()
            raise

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model. The results are torch tensors, in the module's own structure and dtypes."""
        with self._lock:
            if not kwargs and self._repeated is not None:
                traits, runner = self._repeated
                try:
                    is_repeated = [*map(_traits, args)] == traits
                except (AttributeError, RuntimeError):
                    is_repeated = False
                if is_repeated:
                    return unflatten(self._main.result, runner(args))
        return self._call(self._main, args, kwargs)

    @property
    def entries(self) -> tuple[str, ...]:
        """The names of the file's entry points. A plain call runs the first."""
        return tuple(self._model.entries)

    def run(
        self, args: Any = (), kwargs: Mapping[str, Any] | None = None, out: Any = None, *, entry: str | None = None
    ) -> Any:
        """As calling the session. With `out`, tensors in the results' structure, it fills and returns those."""
        return self._call(self._entry(entry), *as_call(args, kwargs), out)

    def reset(self) -> None:
        """Give the buffers that `forward` changes their saved values again."""
        with self._lock:
            self._require_open()
            self._state_changes += 1
            self._backend.reset()

    def report(self, *, entry: str | None = None) -> dict[str, Any]:
        """What runs where, and what it costs, for the entry point and the shapes that were last prepared."""
        with self._lock:
            return {"device": self.device, **self._latest(entry).report()}

    def close(self) -> None:
        """Let go of the device. Closing twice is harmless."""
        with self._lock:
            if self._closed:
                return
            self._closed, self._repeated = True, None
            try:
                for runner, _ in self._runners.values():
                    runner.close()
            finally:
                self._backend.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tico.Session on {self.device}{', closed' if self._closed else ''}>"

    def _require_open(self) -> None:
        if self._closed:
            raise InputError("The session is closed. Open another with tico.load().")

    def _entry(self, name: str | None) -> Entry:
        if name is not None and name not in self.entries:
            raise InputError(f"The model has no entry point {name!r}. It has: {', '.join(self.entries)}.")
        return self._main if name is None else self._model.entries[name]

    def _latest(self, entry: str | None = None) -> Runner:
        wanted = None if entry is None else id(self._entry(entry))
        runners = [runner for key, (runner, _) in self._runners.items() if wanted in (None, key[0])]
        if not runners:
            raise InputError(
                "The model has dynamic dimensions, so there is nothing to report until it has been called."
            )
        return runners[-1]

    def _prepare(self, entry: Entry, key: _Key, sizes: dict[str, int]) -> tuple[Runner, dict[str, int]]:
        if len(self._runners) >= _CACHED_SHAPES:
            self._runners.popitem(last=False)[1][0].close()
        self._runners[key] = self._backend.prepare(graph_for(entry, sizes)), sizes
        return self._runners[key]

    def _runner_for(self, entry: Entry, inputs: Sequence[Tensor]) -> tuple[Runner, dict[str, int]]:
        self._require_open()
        self._repeated = None
        key = (id(entry), *map(_shape_and_dtype, inputs))
        if (known := self._runners.get(key)) is None:
            return self._prepare(entry, key, sizes_of(entry, inputs))
        self._runners.move_to_end(key)
        return known

    def _run_flat(self, entry: Entry, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        """From the inputs of the entry's Graph to its outputs."""
        with self._lock:
            return self._or_undo(self._runner_for(entry, inputs)[0], inputs, observer)

    def _or_undo(self, work: Callable[..., Any], *args: Any) -> Any:
        self._state_changes += 1
        self._backend.begin()
        try:
            return work(*args)
        except BaseException:
            self._backend.undo()
            raise

    def _call(self, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Any:
        given = self._binders[id(entry)](args, kwargs)
        inputs = list(map(as_tensor, given, entry.graph.inputs))
        with self._lock:
            runner, sizes = self._runner_for(entry, inputs)
            if out is None and not entry.written_inputs and not entry.graph.state_before:
                if given is args and entry is self._main and all(map(is_, inputs, args)):
                    self._repeated = [*map(_traits, args)], runner
                return unflatten(entry.result, runner(inputs))
            # Whatever can be refused is refused before the run, which moves the state on.
            targets = [] if out is None else _targets(entry, out, sizes)
            check_written_inputs(entry, given)
            written = [(new, given[old]) for old, new in entry.written_inputs.items()]
            return self._or_undo(_run_into, runner, inputs, entry.result, written + targets, out)


def _key_of_saved_shapes(entry: Entry) -> _Key:
    return (id(entry), *((value.shape, value.dtype.to_torch()) for value in entry.graph.inputs))


def _run_into(runner: Runner, inputs: list[Tensor], result: Tree, targets: list[tuple[int, Any]], out: Any) -> Any:
    outputs = runner(inputs)
    if targets and any(tensor.is_meta for tensor in outputs):
        return unflatten(result, outputs)
    for place, target in targets:
        _store(target, outputs[place])
    return unflatten(result, outputs) if out is None else out


def _targets(entry: Entry, out: Any, sizes: dict[str, int]) -> list[tuple[int, Tensor]]:
    found: dict[int, Any] = {}
    flatten(entry.result, out, "out", found)
    for place, target in found.items():
        shape, dtype = entry.graph.outputs[place].type
        sized = substitute(shape, sizes) if sizes else shape
        if not isinstance(target, Tensor) or target.shape != sized or target.dtype != dtype.to_torch():
            came = describe(target) if isinstance(target, Tensor) else type(target).__name__
            raise InputError(f"out for {entry.output_names[place]} should be {dtype}{list(sized)}, and is {came}.")
    return list(found.items())


def _store(target: Tensor | np.ndarray, result: Tensor) -> None:
    if isinstance(target, Tensor):
        if target.requires_grad or target.is_inference():
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                target.copy_(result)
        else:
            target.copy_(result)
    else:
        target[...] = (result.float() if result.dtype is torch.bfloat16 else result).numpy()
