"""Reading a checkpoint: one file, or shards by their index or folder. No code in it is run."""

import json
import os
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from tico.errors import InputError
from tico.loading.tensor_files import read_arrays
from tico.support.files import start_of

_MOST_ATTEMPTS = 100
_SHARD = re.compile(r"-\d+-of-(\d+)(?=\.\w+$)")
_IN_A_FOLDER = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "pytorch_model*.bin", "*.pt", "*.pth")
"""The first of these that a folder has are its weights."""


class Checkpoint(NamedTuple):
    content: Mapping[Any, Any]
    skipped: list[str]
    """The classes and functions in it that were not loaded."""


class _Skipped:
    """It stands in for whatever a training script saves beside the weights, such as a date or its configuration."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


_CONTAINERS = {"SETITEM": OrderedDict, "append to": list, "extend": list}
"""`weights_only` puts items into plain dicts and lists only. These are the words with which it refuses another."""


def _stand_in(name: str, container: type | None) -> type:
    return type(name, (_Skipped,), {"__new__": lambda *_: container()} if container else {})


def needs_code(path: str, why: str) -> InputError:
    return InputError(
        f"{path} is no whole safetensors file, nor a state dict that loads without running code ({why}). "
        "Save one with torch.save(model.state_dict(), ...)."
    )


def _unpickled(path: str) -> Checkpoint:
    """`weights_only` names one class that it refuses at a time. Each gets a stand-in that does nothing."""
    containers: dict[str, type | None] = {}
    for _ in range(_MOST_ATTEMPTS):
        kinds = {name: _stand_in(name, container) for name, container in containers.items()}
        allowed: list[Any] = [(kind, name if "." in name else f"builtins.{name}") for name, kind in kinds.items()]
        try:
            with torch.serialization.safe_globals(allowed):
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return Checkpoint(content, list(containers))
        except Exception as error:
            text = str(error)
            refused = re.search(r"GLOBAL (\S+)", text)
            filled = next((name for name, kind in kinds.items() if f"got {kind}" in text), None)
            if refused and refused[1] not in containers:
                containers[refused[1]] = None
            elif filled and (found := [kind for word, kind in _CONTAINERS.items() if word in text]):
                containers[filled] = found[0]
            else:
                name = refused[1] if refused else filled or next(reversed(containers), None)
                raise needs_code(path, f"it needs {name}" if name else type(error).__name__) from error
    raise needs_code(path, f"it needs {len(containers)} classes or more")


def _is_npz(path: str) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _read_file(path: str) -> Checkpoint:
    try:
        if start_of(path)[8:9] == b"{":
            return Checkpoint(load_file(path), [])
        if zipfile.is_zipfile(path) and _is_npz(path):
            return Checkpoint(read_arrays(path), [])
    except (SafetensorError, zipfile.BadZipFile) as error:
        raise needs_code(path, type(error).__name__) from error
    content, skipped = _unpickled(path)
    if isinstance(content, _Skipped):
        raise needs_code(path, f"it needs {skipped[0]}")
    if not isinstance(content, Mapping):
        raise InputError(
            f"{path} holds a {type(content).__name__}. Save a state dict: torch.save(model.state_dict(), ...)."
        )
    return Checkpoint(content, skipped)


def _indexed(index: str) -> list[str]:
    start_of(index)
    try:
        names = dict.fromkeys(json.loads(Path(index).read_bytes())["weight_map"].values())
        shards = [os.path.join(os.path.dirname(index), name) for name in names]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is no index of shards, which has a weight_map. Name the weights' file.") from error
    if missing := [name for name, shard in zip(names, shards) if not os.path.isfile(shard)]:
        raise InputError(f"{index} lists {', '.join(missing)}, which is not beside it. Copy all the shards.")
    return shards


def _in_folder(folder: str) -> str:
    """The folder's one index or file, or any one of its shards."""
    for pattern in _IN_A_FOLDER:
        found = {_SHARD.sub("", path.name): str(path) for path in Path(folder).glob(pattern) if path.name[0] != "."}
        if len(found) > 1:
            raise InputError(f"{folder} has several checkpoints: {', '.join(sorted(found.values()))}. Name one.")
        if found:
            return found.popitem()[1]
    raise InputError(f"{folder} has no safetensors file or state dict. Name the weights' file.")


def _with_siblings(path: str) -> list[str]:
    """model-00001-of-00002.safetensors stands for both shards."""
    file = Path(path)
    if not (shard := _SHARD.search(file.name)) or not file.exists():
        return [path]
    pattern = re.compile(rf"{re.escape(file.name[: shard.start()])}-\d+-of-{shard[1]}{re.escape(file.suffix)}")
    return sorted(str(other) for other in file.parent.iterdir() if pattern.fullmatch(other.name))


def files_of(path: str) -> list[str]:
    """The files that hold a checkpoint, with their index first if they have one."""
    path = _in_folder(path) if os.path.isdir(path) else path
    return [path, *_indexed(path)] if _is_index(path) else _with_siblings(path)


def _is_index(path: str) -> bool:
    return path.lower().endswith(".json")


def read_checkpoint(path: str) -> Checkpoint:
    content: dict[Any, Any] = {}
    skipped: list[str] = []
    for file in (file for file in files_of(path) if not _is_index(file)):
        shard = _read_file(file)
        if twice := content.keys() & shard.content.keys():
            raise InputError(f"{file} has {min(map(str, twice))}, which another shard has too. Use shards of one save.")
        content |= shard.content
        skipped += shard.skipped
    return Checkpoint(content, skipped)
