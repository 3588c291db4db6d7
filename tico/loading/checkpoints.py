"""Finding a module's weights in a checkpoint, and loading them only if they fit."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tico.errors import InputError, TicoWarning
from tico.ir.data import storage_key
from tico.loading.checkpoint_files import needs_code, read_checkpoint

_WRAPPERS = ("state_dict", "model_state_dict", "model", "ema_model")
"""Where several parts of a checkpoint fit the model, the first of these holds its weights."""
_COUNTERS = ("n_averaged", "initted", "step", "num_updates", "decay")
"""What an average of weights, such as `AveragedModel`, keeps beside them."""


class _Part(NamedTuple):
    """A dict in the checkpoint, or those of its keys that share a prefix."""

    trail: tuple[str, ...]
    """The keys that lead to the dict, and the words of the prefix."""
    weights: dict[str, Any]
    """By the module's names."""
    beside: list[str]
    """The dict's tensors that lack the prefix."""

    @property
    def name(self) -> str:
        return ".".join(self.trail)


def split_part(name: str) -> tuple[str, str]:
    """The file, and what follows it in FILE:PART."""
    file, _, part = name.rpartition(":")
    return (file, part.strip()) if os.path.exists(file) and not os.path.exists(name) else (name, "")


def _uncompiled(key: object) -> str:
    return str(key).replace("_orig_mod.", "")


def _dicts(content: Mapping[Any, Any], trail: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield trail, content
    for key, item in content.items():
        if isinstance(item, Mapping) and len(trail) < 4:
            yield from _dicts(item, (*trail, str(key)))


def _named_shadows(found: Mapping[Any, Any], module: torch.nn.Module) -> Mapping[Any, Any]:
    """torch-ema and diffusers keep their average as a list, in the order of the module's parameters."""
    if not isinstance(shadows := found.get("shadow_params"), list):
        return found
    names = [name for name, _ in module.named_parameters()]
    return dict(zip(names, shadows)) if len(shadows) == len(names) else found


def _parts(content: Mapping[Any, Any], module: torch.nn.Module, own: Iterable[str]) -> Iterator[_Part]:
    """Each dict, and each prefix under which one has a name of the module's."""
    names = {_uncompiled(key): key for key in own}
    for trail, found in _dicts(content):
        items = {_uncompiled(key): item for key, item in _named_shadows(found, module).items()}
        cuts = ((key, at + 1) for key in items for at, letter in enumerate(key) if letter == ".")
        for prefix in dict.fromkeys(["", *(key[:at] for key, at in cuts if key[at:] in names)]):
            inside = {key.removeprefix(prefix): item for key, item in items.items() if key.startswith(prefix)}
            yield _Part(
                (*trail, *prefix.split(".")[:-1]),
                {names.get(key, key): item for key, item in inside.items() if key in names or _is_weight(key, item)},
                [key for key, item in items.items() if not key.startswith(prefix) and _is_weight(key, item)],
            )


def _is_weight(key: str, item: object) -> bool:
    return isinstance(item, Tensor) and not (key.rpartition(".")[2] in _COUNTERS and item.numel() == 1)


def _precedence(part: _Part) -> list[int]:
    """A sort key: the order of `_WRAPPERS`, then their parent, and then all other names alike."""
    ranks: list[int] = []
    for word in (word for word in part.trail if word != "module"):
        if word not in _WRAPPERS:
            return [*ranks, len(_WRAPPERS) + 1]
        ranks.append(_WRAPPERS.index(word))
    return [*ranks, len(_WRAPPERS)]


def _fit(part: _Part, own: Mapping[str, Any]) -> tuple[int, int]:
    """How many of the module's names it has, and how many of those with the right shape."""
    shared = own.keys() & part.weights.keys()
    return len(shared), sum(_shape(own[key]) == _shape(part.weights[key]) for key in shared)


def _chosen(path: str, wanted: str, parts: list[_Part], own: Mapping[str, Any]) -> tuple[_Part, list[_Part]]:
    """The part that fits best, and the others that fit as well."""
    if wanted:
        most = max(_fit(part, own) for part in parts)
        fitting = [part.name for part in parts if part.name and most[0] and _fit(part, own) == most]
        parts = [part for part in parts if f".{wanted}." in f".{part.name}."]
        if not parts:
            raise InputError(f"{path} has no part {wanted!r}. It has weights of this model in: {_some(fitting)}.")
    best = max(_fit(part, own) for part in parts)
    first, *others = sorted((part for part in parts if _fit(part, own) == best), key=_precedence)
    if not best[0]:
        return max([first, *others], key=lambda part: len(part.weights)), []
    if others and _precedence(others[0]) == _precedence(first):
        raise InputError(
            f"{path} holds several sets of weights: {_some(part.name for part in (first, *others))}. "
            f"Name one, as in --weights {path}:{others[0].name}"
        )
    return first, others


def _some(keys: Iterable[str]) -> str:
    names = list(keys) or ["none"]
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _has_numbers(item: object) -> bool:
    return isinstance(item, Tensor) and not is_lazy(item) and not item.is_meta


def _shape(item: Any) -> list[int] | None:
    return list(item.shape) if _has_numbers(item) else None


def _changes_meaning(item: Tensor, own: Tensor) -> bool:
    """Whether a cast to the module's dtype would do more than round. A mask or a count may become a float."""
    if own.is_floating_point() or own.is_complex():
        is_quantised = item.is_quantized or item.dtype is torch.int8 or isinstance(own, torch.nn.Parameter)
        return not own.is_complex() if item.is_complex() else not item.is_floating_point() and is_quantised
    return item.dtype != own.dtype and (item.is_quantized or not torch.equal(item.to(own.dtype).to(item.dtype), item))


def _require_fit(path: str, model: str, found: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    places = {key: storage_key(item) if _has_numbers(item) else key for key, item in own.items()}
    # safetensors keeps tied weights under one name only.
    covered = {places[key] for key in found.keys() & own.keys()}
    pairs = {key: (item, own[key]) for key, item in found.items() if isinstance(own.get(key), Tensor)}
    cast = [
        f"{key} ({item.dtype}, not {mine.dtype})".replace("torch.", "")
        for key, (item, mine) in pairs.items()
        if _has_numbers(item) and _changes_meaning(item, mine)
    ]
    faults = {
        "lacks": [key for key in own if places[key] not in covered and not key.endswith("num_batches_tracked")],
        "has weights that the model does not have:": [key for key in found if key not in own],
        "has no tensor with numbers for": [key for key, (item, _) in pairs.items() if not _has_numbers(item)],
        "has other shapes for": [
            f"{key} ({_shape(item)}, not {_shape(mine)})"
            for key, (item, mine) in pairs.items()
            if _has_numbers(mine) and _has_numbers(item) and item.shape != mine.shape
        ],
        "has another kind of number for": cast,
    }
    if any(faults.values()):
        listing = "".join(f"\n  it {what} {_some(keys)}" for what, keys in faults.items() if keys)
        advice = " Quantised weights mean nothing without their scales, so dequantise them first." * bool(cast)
        raise InputError(f"{path} does not fit {model}:{listing}\nUse the checkpoint of this very model.{advice}")


def load_weights(module: torch.nn.Module, name: str) -> None:
    """`name` is FILE or FILE:PART. That part must have every weight of the module, and no others."""
    (path, wanted), own = split_part(name), module.state_dict(keep_vars=True)
    content, skipped = read_checkpoint(path)
    part, others = _chosen(path, wanted, list(_parts(content, module, own)), own)
    if skipped and not any(isinstance(item, Tensor) for item in part.weights.values()):
        raise needs_code(path, f"it needs {skipped[0]}")
    _require_fit(path, type(module).__name__, part.weights, own)
    try:
        module.load_state_dict(part.weights, strict=False)
    except Exception as error:  # a module may load its weights with code of its own
        raise InputError(f"{type(module).__name__} cannot load {path}: {error}") from error
    if others:
        message = f"{path} holds several sets of weights, and {part.name or 'the outermost'} was loaded."
        warnings.warn(f"{message} For another, use --weights {path}:{others[0].name}", TicoWarning, stacklevel=2)
    elif part.beside and not wanted:
        message = f"The weights under {part.name} in {path} were loaded, and these were not: {_some(part.beside)}."
        warnings.warn(message, TicoWarning, stacklevel=2)
