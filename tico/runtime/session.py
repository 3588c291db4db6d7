"""The Session: a model on a device, called like the module that it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter, is_
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tico.devices.backend import Runner
from tico.errors import InputError
from tico.ir import Entry, Tree, ops
from tico.ir.dims import substitute
from tico.runtime.inputs import as_tensor, check_written_inputs, describe
from tico.runtime.loaded import LoadedModel
from tico.runtime.structure import binder, flatten, unflatten
from tico.support.arguments import as_call

_traits = attrgetter("__class__", "is_cpu", "layout", "requires_grad", "shape", "dtype")
_END = object()


class Session:
    """Made by `tico.load`. Calls from several threads take turns."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.device = loaded.device
        """The device that it runs on; never `auto`."""
        self._loaded = loaded
        self._main = loaded.model.main
        self._binders = {id(entry): binder(entry) for entry in loaded.model.entries.values()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model. The results are torch tensors, in the module's own structure and dtypes."""
        with self._loaded.lock:
            # If the last call was of plain tensors and changed nothing, one more like it needs no other check.
            if not kwargs and (repeated := self._loaded.repeated) is not None:
                traits, runner = repeated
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
        return tuple(self._loaded.model.entries)

    def run(
        self, args: Any = (), kwargs: Mapping[str, Any] | None = None, out: Any = None, *, entry: str | None = None
    ) -> Any:
        """As calling the session. With `out`, tensors in the results' structure, it fills and returns those."""
        return self._call(self._loaded.entry(entry), *as_call(args, kwargs), out)

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The results for each batch in turn. With `trace=True`, a batch is uploaded while the one before it runs.

        A batch is a tuple of arguments, a mapping of keyword arguments, or the one tensor that the model takes. At most
        one is taken ahead of the results, and its error is raised only after those of all earlier batches.
        """
        if isinstance(batches, Tensor | np.ndarray | Mapping | str) or not _is_iterable(batches):
            raise InputError(
                f"map takes a list or an iterator with one item for each call, and got {type(batches).__name__}. "
                "For a single batch, call the session."
            )
        return self._results(iter(batches))

    def reset(self) -> None:
        """Give the buffers that `forward` changes their saved values again."""
        self._loaded.reset()

    def report(self, *, entry: str | None = None) -> dict[str, Any]:
        """What runs where, and what it costs, for the entry point and the shapes that were last prepared."""
        return self._loaded.report(entry)

    def close(self) -> None:
        """Let go of the device. Closing twice is harmless."""
        self._loaded.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Session:
        return Session(self._loaded)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "A session holds a device, so it cannot be copied or pickled. "
            "Pass on the CircleModel or its path, and call tico.load() again."
        )

    def __repr__(self) -> str:
        return f"<tico.Session on {self.device}{', closed' if self._loaded.is_closed else ''}>"

    def _results(self, batches: Iterator[Any]) -> Iterator[Any]:
        running: list[Callable[[], Any]] = []
        while True:
            try:
                if (batch := next(batches, _END)) is _END:
                    break
                call = as_call((), batch) if isinstance(batch, Mapping) else as_call(batch)
                started = self._start(*call)
            except Exception:
                yield from (wait() for wait in running)
                raise
            yield from (wait() for wait in running)
            running = [started] if started else []
            if not started:
                yield self._call(self._main, *call)
        yield from (wait() for wait in running)

    def _start(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
        entry = self._main
        if not self._loaded.options.trace or entry.written_inputs or entry.graph.state_before:
            return None
        inputs = list(map(as_tensor, self._binders[id(entry)](args, kwargs), entry.graph.inputs))
        with self._loaded.lock:
            wait = self._loaded.runner_for(entry, inputs)[0].start(inputs)
        return None if wait is None else lambda: unflatten(entry.result, wait())

    def _call(self, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any = None) -> Any:
        given = self._binders[id(entry)](args, kwargs)
        inputs = list(map(as_tensor, given, entry.graph.inputs))
        with self._loaded.lock:
            runner, sizes = self._loaded.runner_for(entry, inputs)
            if out is None and not entry.written_inputs and not entry.graph.state_before:
                if given is args and entry is self._main and all(map(is_, inputs, args)):
                    self._loaded.repeated = [*map(_traits, args)], runner
                return unflatten(entry.result, runner(inputs))
            # Whatever can be refused is refused before the run, which moves the state on.
            targets = [] if out is None else _targets(entry, out, sizes)
            check_written_inputs(entry, given)
            written = [(new, given[old]) for old, new in entry.written_inputs.items()]
            return self._loaded.or_undo(_run_into, runner, inputs, entry.result, written + targets, out)


def loaded_model(session: Session) -> LoadedModel:
    """What lies behind a user's Session, for the parts of tt-export that build on it."""
    return session._loaded


def _is_iterable(batches: Any) -> bool:
    return isinstance(batches, Iterable) or hasattr(batches, "__getitem__")  # a Dataset has only that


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
        if entry.graph.outputs[place].made_by(ops.TRIM):
            raise InputError(f"The size of {entry.output_names[place]} depends on the inputs' values. Leave out `out`.")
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
