"""A name for the numbers that a weight's recipe gives, which holds in any process. Nothing is computed to find it."""

from __future__ import annotations

import hashlib
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from tico.ir import Data
from tico.lowering.mesh.parts import Part
from tico.rewrites.constants.folding import Derived


class Opaque(Exception):
    """The recipe is code of which nothing is known."""


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Fingerprints:
    """Reads each constant once. The hash is a cryptographic one, so that no file can pose as another's weight."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Data, str] = WeakKeyDictionary()

    def of(self, recipe: Any) -> str:
        """For a constant's `tensor` method, or a function of ours over such recipes, as a mesh's shards have."""
        data = getattr(recipe, "__self__", None)
        if isinstance(data, Data) and recipe == data.tensor:
            return self._of_data(data)
        if isinstance(recipe, int):
            return digest_of(recipe)
        if isinstance(recipe, partial) and not recipe.keywords:
            name = f"{recipe.func.__module__}.{getattr(recipe.func, '__qualname__', '<unnamed>')}"
            if name.startswith("tico.") and "<" not in name:  # a closure has inputs that do not show
                return digest_of(name, *map(self.of, recipe.args))
        raise Opaque

    def _of_data(self, data: Data) -> str:
        if data not in self._known:
            self._known[data] = digest_of(data.shape, data.dtype.name, self._content(data))
        return self._known[data]

    def _content(self, data: Data) -> object:
        if isinstance(data, Derived):
            return data.operation, [self._of_data(operand) for operand in data.operands]
        if isinstance(data, Part):
            return data.split, self._of_data(data.whole)
        content = hashlib.sha256()
        for chunk in data.chunks():
            content.update(chunk)
        return content.hexdigest()
