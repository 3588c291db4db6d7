"""CircleModel: an exported model, in memory or mapped from a file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from tico.circle import read_model, write_model
from tico.errors import InputError
from tico.ir import Model
from tico.support.files import PathLike, map_file, writing

if TYPE_CHECKING:
    from tico.runtime.session import Session


class CircleModel:
    """Get one from `tico.convert` or `CircleModel.load`. Calling it runs it on `cpu`."""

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
        if self._session is None:
            from tico.runtime.loaded import LoadedModel  # here, since opening a file needs no torch
            from tico.runtime.session import Session

            self._session = Session(LoadedModel(self._model, "cpu"))
        return self._session(*args, **kwargs)


def is_tflite(path: PathLike) -> bool:
    return os.fsdecode(path).lower().endswith(".tflite")


def open_model(source: PathLike | CircleModel, *, fold: bool = True) -> Model:
    """The Model behind a path or a CircleModel."""
    if isinstance(source, CircleModel):
        return source._model
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a path or a CircleModel, got {type(source).__name__}. Call tico.convert() first.")
    return read_model(map_file(source), os.fspath(source), fold=fold)
