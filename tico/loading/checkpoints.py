"""Weights from a safetensors or state-dict file. No code in it is run."""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.parameter import is_lazy

from tico.errors import InputError
from tico.ir.data import storage_key
from tico.support.files import start_of

_WRAPPERS = ("state_dict", "model_state_dict", "model")
"""Where several parts of a checkpoint fit the model, the first of these holds its weights."""
_BOOKKEEPING = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"pathlib.{inner}{name}" for inner in ("", "_local.") for name in ("PosixPath", "WindowsPath")),
)
"""What training scripts save beside the weights, and `weights_only` refuses."""


class _Skipped:
    """It stands in for a checkpoint's objects that are no weights."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _read(path: str) -> Mapping[Any, Any]:
    is_safetensors = start_of(path)[8:9] == b"{"
    stand_ins: list[Any] = [(_Skipped, name) for name in _BOOKKEEPING]
    try:
        with torch.serialization.safe_globals(stand_ins):
            content = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} is no whole safetensors file, nor a state dict that loads without running code "
            f"({f'it needs {needed[1]}' if needed else type(error).__name__}). "
            "Save one with torch.save(model.state_dict(), ...)."
        ) from error
    if not isinstance(content, Mapping):
        raise InputError(
            f"{path} holds a {type(content).__name__}. Save a state dict: torch.save(model.state_dict(), ...)."
        )
    return content


def _uncompiled(key: object) -> str:
    return str(key).replace("_orig_mod.", "")


def _renamed(found: Mapping[Any, Any], own: Set[str]) -> dict[str, Any]:
    """Rename a checkpoint's keys to the module's, by dropping torch.compile's marks and a prefix that all share."""
    names, keys = {_uncompiled(key): key for key in own}, [_uncompiled(key) for key in found]
    choices = [keys]
    while keys and all("." in key for key in keys) and len({key.partition(".")[0] for key in keys}) == 1:
        choices.append(keys := [key.partition(".")[2] for key in keys])
    best = max(choices, key=lambda keys: len(names.keys() & keys))
    return {names.get(key, key): item for key, item in zip(best, found.values())}


def _parts(content: Mapping[Any, Any], trail: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield trail, content
    for key, item in content.items():
        if isinstance(item, Mapping) and len(trail) < 4:
            yield from _parts(item, (*trail, str(key)))


def _precedence(trail: tuple[str, ...]) -> list[int]:
    """A sort key for a checkpoint's parts: the order of `_WRAPPERS`, with a nested part before its parent."""
    return [*(_WRAPPERS.index(key) if key in _WRAPPERS else len(_WRAPPERS) for key in trail), len(_WRAPPERS) + 1]


def _state_dict(path: str, own: Set[str]) -> dict[str, Any]:
    """The part of the checkpoint that has the most of the module's names."""
    parts = {trail: _renamed(part, own) for trail, part in _parts(_read(path))}
    fits = {trail: (len(own & part.keys()), set(trail) <= set(_WRAPPERS)) for trail, part in parts.items()}
    best = max(fits.values())
    chosen = [trail for trail in parts if fits[trail] == best]
    if best[0] and not best[1] and len(chosen) > 1:
        raise InputError(
            f"{path} holds several sets of weights: {', '.join('.'.join(trail) for trail in chosen)}. "
            "Save the one that you want in a file of its own."
        )
    return parts[min(chosen, key=_precedence)]


def _some(keys: Iterable[str]) -> str:
    names = list(keys)
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _has_numbers(item: object) -> bool:
    return isinstance(item, torch.Tensor) and not is_lazy(item) and not item.is_meta


def load_weights(module: torch.nn.Module, path: str) -> None:
    """Every weight of the module must be in the file, and every one in the file must be the module's."""
    own = module.state_dict()
    found = _state_dict(path, own.keys())
    places = {key: storage_key(item) if _has_numbers(item) else key for key, item in own.items()}
    # safetensors keeps tied weights under one name only.
    covered = {places[key] for key in found.keys() & own.keys()}
    missing = [key for key in own if places[key] not in covered and not key.endswith("num_batches_tracked")]
    faults = {
        "lacks": missing,
        "has weights that the model does not have:": [key for key in found if key not in own],
        "has no tensor with numbers for": [
            key for key, item in found.items() if isinstance(own.get(key), torch.Tensor) and not _has_numbers(item)
        ],
        "has other shapes for": [
            f"{key} ({list(item.shape)}, not {list(own[key].shape)})"
            for key, item in found.items()
            if _has_numbers(own.get(key)) and _has_numbers(item) and item.shape != own[key].shape
        ],
    }
    if any(faults.values()):
        listing = "".join(f"\n  it {what} {_some(keys)}" for what, keys in faults.items() if keys)
        raise InputError(
            f"{path} does not fit {type(module).__name__}:{listing}\nUse the checkpoint of this very model."
        )
    try:
        module.load_state_dict(found, strict=False)
    except Exception as error:  # a module may load its weights with code of its own
        raise InputError(f"{type(module).__name__} cannot load {path}: {error}") from error
