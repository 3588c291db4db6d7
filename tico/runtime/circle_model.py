"""CircleModel: an exported model, in memory or mapped from a file."""

from __future__ import annotations

import io
import os
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from tico.circle import read_model, write_model
from tico.errors import InputError
from tico.ir import Model
from tico.support.files import PathLike, map_file, writing

if TYPE_CHECKING:
    from tico.devices.host import HostBackend, HostState
    from tico.runtime.session import Session


class CircleModel:
    """Get one from `tico.convert` or `CircleModel.load`. Calling it runs it on `cpu`.

    As with a module, a deep copy or a pickle goes on from the state that the calls so far have left.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._session: Session | None = None

    @staticmethod
    def load(path: PathLike) -> CircleModel:
        """Open a .circle or .tflite file. Its weights are mapped, not read, and no code in it is run."""
        return CircleModel(open_model(path))

    def save(self, path: PathLike) -> None:
        """Write the file whole or not at all. A name that ends in .tflite gives a file for LiteRT."""
        with writing(path) as file:
            write_model(self._model, file, tflite=is_tflite(path))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_cpu()(*args, **kwargs)

    def __copy__(self) -> CircleModel:
        twin = CircleModel(self._model)
        twin._session = self._session
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> CircleModel:
        """The copy shares the Graphs and the weights, which nothing changes."""
        twin = CircleModel(replace(self._model, settings=deepcopy(self._model.settings, memo)))
        twin._resume(self._changed_state())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        write_model(self._model, file := io.BytesIO())
        return {"file": file.getvalue(), "state": self._changed_state()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._model, self._session = read_model(memoryview(pickled["file"]), "The pickled model"), None
        self._resume(pickled["state"])

    def _changed_state(self) -> dict[str, Any]:
        if self._session is None:
            return {}
        with self._session._loaded.lock:
            state = self._host_state()
            return {name: state[name].clone() for name in self._model.state if state.has_changed(name)}

    def _resume(self, state: dict[str, Any]) -> None:
        if state:
            self._host_state().replace(state.items())

    def _host_state(self) -> HostState:
        return cast("HostBackend", self._on_cpu()._loaded.backend).state

    def _on_cpu(self) -> Session:
        if self._session is None:
            from tico.runtime.loaded import LoadedModel  # here, since opening a file needs no torch
            from tico.runtime.session import Session

            self._session = Session(LoadedModel(self._model, "cpu"))
        return self._session


def is_tflite(path: PathLike) -> bool:
    return os.fsdecode(path).lower().endswith(".tflite")


def open_model(source: PathLike | CircleModel, *, fold: bool = True) -> Model:
    """The Model behind a path or a CircleModel."""
    if isinstance(source, CircleModel):
        return source._model
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a path or a CircleModel, got {type(source).__name__}. Call tico.convert() first.")
    return read_model(map_file(source), os.fspath(source), fold=fold)
