"""Weights in the layouts that kernels want: made on first use, and shared by all shapes and entry points."""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tico.ir import Data, Model, ops
from tico.ir.data import BytesData
from tico.support.files import drop_pages

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    """The process's memory limit. Going by free memory instead would make results differ from run to run."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    with suppress(ImportError):
        import resource

        limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return min((limit for limit in limits if limit > 0), default=0)


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def drop_weight(data: Data) -> None:
    if isinstance(data, BytesData):
        drop_pages(data.blob.read())


class Packed:
    """A packed weight, which lives as long as a kernel holds it. It keeps `data` alive, so that its key stays valid."""

    def __init__(self, data: Data, tensor: Tensor) -> None:
        self.data, self.tensor = data, tensor


class PackedWeights:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._packed: WeakValueDictionary[Hashable, Packed] = WeakValueDictionary()
        self.dequantized: WeakValueDictionary[Hashable, torch.UntypedStorage] = WeakValueDictionary()
        self.are_streamed = False

    def stream(self) -> None:
        """Make no copies. Each weight is read now for its checksum, or a schedule would read them all at once."""
        self.are_streamed, self.fit_in_memory = True, False
        for value in (value for entry in self._model.entries.values() for value in entry.graph.constants()):
            if value.data is not None:
                drop_weight(value.data)

    @cached_property
    def fit_in_memory(self) -> bool:
        """Whether copies would leave room. If not, weights are read where they are mapped, and can be paged out."""
        constants = (value.data for entry in self._model.entries.values() for value in entry.graph.constants())
        sizes = {data.key: data.nbytes for data in constants if data}
        for node in (node for entry in self._model.entries.values() for node in entry.graph.all_nodes()):
            if node.op is ops.DEQUANTIZE and (codes := node.inputs[0].data):
                sizes[codes.key] = node.output.nbytes
        return 3 * sum(sizes.values()) <= memory_bytes()

    def packed(self, data: Data, layout: Hashable, pack: Callable[[Tensor], Tensor]) -> Packed:
        """The copy that `pack` makes of `data`, cached under `layout`."""
        key = (data.key, data.shape, data.dtype, layout)
        if (packed := self._packed.get(key)) is None:
            tensor = data.tensor()
            if not isinstance(data, BytesData):  # oneDNN would make a copy-on-write snapshot a lasting copy
                tensor = dense_copy(tensor)
            packed = self._packed[key] = Packed(data, pack(tensor))
            drop_weight(data)
        return packed

    def shared(self, packed: Packed, layout: Hashable) -> Packed:
        """Return an earlier copy that turned out to have the same layout, or else this one."""
        return self._packed.setdefault((packed.data.key, packed.data.shape, packed.data.dtype, layout), packed)
