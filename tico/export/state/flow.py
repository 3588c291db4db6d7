"""Following tensors through a real call: what each was computed from, and which were written in place."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_OVERWRITES = ("copy_", "fill_", "zero_")


def tensors_in(item: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(item) if isinstance(leaf, Tensor)]


def storage_of(tensor: Tensor) -> Hashable:
    """It keeps no data alive, and no later storage equals it. All tensors that have no storage count as one."""
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout is torch.strided else None


class Flow(TorchDispatchMode):
    """A result gets the labels of its operands. Labels belong to storages, so that views share them."""

    def __init__(self, before_write: Callable[[Hashable], None]) -> None:
        super().__init__()
        self._before_write = before_write
        self._labels: dict[Hashable, set[Any]] = {}
        self.written: set[Hashable] = set()
        self.in_python: set[Any] = set()
        """The labels of the tensors whose values Python has seen, as through `item()`."""

    def label(self, item: Any, label: Any) -> None:
        for tensor in tensors_in(item):
            self._labels[storage_of(tensor)] = self.labels(tensor) | {label}

    def labels(self, item: Any) -> set[Any]:
        return set().union(*(self._labels.get(storage_of(tensor), ()) for tensor in tensors_in(item)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, parameters = func.overloadpacket.__name__, func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args)) | (kwargs or {})
        targets = tensors_in([given.get(parameter.name) for parameter in parameters if parameter.is_write])
        for storage in map(storage_of, targets):
            self._before_write(storage)
            self.written.add(storage)
        if name in _OVERWRITES and targets[0].nbytes == targets[0].untyped_storage().nbytes():
            self._labels[storage_of(targets[0])] = self.labels(args[1:])
        reads_only_a_type = name.startswith("new_") or name.endswith("_like")
        labels = set() if reads_only_a_type else self.labels(given)
        result = func(*args, **(kwargs or {}))
        if not (made := tensors_in(result) + targets):
            self.in_python |= labels
        for tensor in made:
            self._labels[storage_of(tensor)] = self.labels(tensor) | labels
        return result
