"""Tiled weights on disk, as ttnn's host tensors. Nothing in an entry has been on a device."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from tico._version import __version__
from tico.devices.ttnn.cache.disk_cache import FOLDER_VARIABLE, Damaged, DiskCache
from tico.devices.ttnn.cache.fingerprint import Fingerprints, Opaque, digest_of
from tico.devices.ttnn.device import Handle, reason_of, warn
from tico.program.specs import TILE, TILE_SIZE
from tico.program.steps import Weight

_FEWEST_ELEMENTS = TILE_SIZE**2
_HEADER_ROOM = 4096
_LENGTH_BYTES = 8


@cache
def _own_code() -> str:
    """Two checkouts may have one version and compute a weight differently."""
    code = hashlib.sha256(__version__.encode())
    for path in sorted(Path(str(resources.files("tico"))).rglob("[_a-z]*.py")):
        code.update(path.read_bytes())
    return code.hexdigest()


class WeightCache:
    """One session's use of the cache. `setting` is whatever about ttnn and the device may decide the bytes."""

    def __init__(self, disk: DiskCache, ttnn: Any, setting: tuple[object, ...]) -> None:
        self._disk, self._ttnn = disk, ttnn
        self._setting = (*setting, str(torch.__version__), _own_code())
        self._fingerprints = Fingerprints()
        self._can_write = True
        self._has_met_damage = False

    def tiled(self, weight: Weight, tile: Callable[[], Handle]) -> Handle:
        """What `tile` gives, from the disk if it is there."""
        key = self._key(weight)
        if key is None:
            return tile()
        tensor = self._read(key)
        if tensor is None:
            tensor = tile()
            if self._can_write:
                self._write(key, tensor, weight.tensor.spec.nbytes)
        return tensor

    def _key(self, weight: Weight) -> str | None:
        spec = weight.tensor.spec
        if spec.layout is not TILE or torch.Size(spec.shape).numel() < _FEWEST_ELEMENTS:
            return None  # quicker to make than to look up
        try:
            return digest_of(self._setting, spec.shape, spec.dtype, spec.layout, self._fingerprints.of(weight.make))
        except Opaque:
            return None

    def _read(self, key: str) -> Handle | None:
        try:
            path = self._disk.find(key)
            return None if path is None else self._ttnn.load_tensor(path)
        except Damaged as damaged:
            if not self._has_met_damage:
                self._has_met_damage = True
                warn(f"The weight cache has a damaged entry, {damaged}. It is made again, as is any other.")
        except RuntimeError:
            pass  # another process has just removed it
        return None

    def _write(self, key: str, tensor: Handle, shard_bytes: int) -> None:
        size = shard_bytes * len(self._ttnn.get_device_tensors(tensor))
        try:
            self._disk.add(key, size + _HEADER_ROOM, partial(self._dump, tensor, size))
        except (OSError, RuntimeError) as error:
            self._can_write = False
            warn(
                f"The weight cache {self._disk.folder} cannot be written, so the next load will be no faster: "
                f"{getattr(error, 'strerror', None) or reason_of(error)}. "
                f"Set {FOLDER_VARIABLE} to another folder, or to off."
            )

    def _dump(self, tensor: Handle, size: int, path: Path) -> None:
        self._ttnn.dump_tensor(path, tensor)
        # ttnn can miss a failed write. Its file is the length of a header, that header, and the tiles.
        with open(path, "rb") as file:
            header = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if os.fstat(file.fileno()).st_size != _LENGTH_BYTES + header + size:
                raise OSError("an entry was cut short")
