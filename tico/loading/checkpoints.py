"""Weights from a safetensors or state-dict file. No code in it is run."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors.torch import load_file

from tico.errors import InputError
from tico.files import map_file
from tico.ir.data import storage_key

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def _read(path: str) -> dict[str, Any]:
    is_safetensors = map_file(path)[8:9] == b"{"
    try:
        content = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path} is no whole safetensors file, nor a state dict that loads without running code "
            f"({type(error).__name__}). Save one with torch.save(model.state_dict(), ...)."
        ) from error
    while isinstance(content, Mapping) and (inner := [k for k in _WRAPPERS if isinstance(content.get(k), Mapping)]):
        content = content[inner[0]]
    if not isinstance(content, Mapping):
        raise InputError(
            f"{path} holds a {type(content).__name__}. Save a state dict: torch.save(model.state_dict(), ...)."
        )
    return {str(key): item for key, item in content.items()}


def _some(keys: Iterable[str]) -> str:
    names = list(keys)
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def load_weights(module: torch.nn.Module, path: str) -> None:
    """Every weight of the module must be in the file, and every one in the file must be the module's."""
    found, own = _read(path), module.state_dict()
    for prefix in _PREFIXES:
        if found.keys() - own.keys() and all(key.startswith(prefix) for key in found):
            found = {key.removeprefix(prefix): item for key, item in found.items()}
    # safetensors keeps tied weights under one name only.
    covered = {storage_key(own[key]) for key in found.keys() & own.keys()}
    missing = [key for key in own if storage_key(own[key]) not in covered and not key.endswith("num_batches_tracked")]
    faults = {
        "lacks": missing,
        "has weights that the model does not have:": [key for key in found if key not in own],
        "has other shapes for": [
            f"{key} ({list(getattr(item, 'shape', ()))}, not {list(own[key].shape)})"
            for key, item in found.items()
            if key in own and getattr(item, "shape", None) != own[key].shape
        ],
    }
    if any(faults.values()):
        listing = "".join(f"\n  it {what} {_some(keys)}" for what, keys in faults.items() if keys)
        raise InputError(
            f"{path} does not fit {type(module).__name__}:{listing}\nUse the checkpoint of this very model."
        )
    module.load_state_dict(found, strict=False)
