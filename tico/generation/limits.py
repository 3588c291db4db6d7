"""The lengths at which a language model starts to compute otherwise, and which a cache therefore may not pass."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from tico.errors import InputError, TicoWarning

_DEFAULT_CACHE_SIZE = 1024
_SWITCHES = {
    "original_max_position_embeddings": "LongRoPE turns all earlier keys by other frequencies",
    "floor_scale": "its attention is scaled by the length",
}
"""What happens beyond each limit that a user would not expect."""


def _rotary_settings(config: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return [one for one in (settings, *settings.values()) if isinstance(one, dict)]


def _limits(config: Any) -> dict[str, int]:
    """Within a sliding window or a chunk, attention is plain causal attention."""
    names = ["max_position_embeddings"]
    if set(getattr(config, "layer_types", None) or ()) != {"full_attention"}:
        names += ["sliding_window", "attention_chunk_size"]
    limits = {name: getattr(config, name, None) for name in names}
    if getattr(config, "attn_temperature_tuning", False):
        limits["floor_scale"] = int(config.floor_scale) - 1
    for settings in _rotary_settings(config):
        if settings.get("rope_type", settings.get("type")) == "longrope":
            name = "original_max_position_embeddings"
            limits[name] = settings.get(name) or getattr(config, name, None)
    return {name: limit for name, limit in limits.items() if limit and limit > 0}


def cache_size_for(config: Any, asked: int | None) -> int:
    if asked is not None and (not isinstance(asked, int) or asked < 2):
        raise InputError(f"The cache size is {asked!r}. Give a number of tokens, 2 or more.")
    wanted, limits = asked or _DEFAULT_CACHE_SIZE, _limits(config)
    name, limit = min(limits.items(), key=lambda item: item[1], default=("", wanted))
    if wanted <= limit:
        return wanted
    why = f", where {_SWITCHES[name]}" if name in _SWITCHES else ""
    if asked:
        raise InputError(f"A cache of {asked} tokens is beyond the model's {name}{why}. Give {limit} or less.")
    if why:
        message = f"The cache holds only {limit} tokens, for prompt and answer: more is beyond the model's {name}{why}."
        warnings.warn(message, TicoWarning, stacklevel=4)
    return limit


def switches(config: Any) -> list[int]:
    """Every length that the configuration names, whether or not it limits the cache."""
    lengths = [settings.get("original_max_position_embeddings") for settings in _rotary_settings(config)]
    lengths += [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "floor_scale")]
    return [int(length) for length in lengths if length]


@contextmanager
def first_frequencies(model: Any) -> Iterator[None]:
    """Hold LongRoPE and dynamic NTK to the frequencies of short sequences, which are right for all that a cache holds.

    transformers would choose them anew in each call, from the largest position in it.
    """
    with ExitStack() as undo:
        for part in model.modules():
            kind = getattr(part, "rope_type", None)
            kinds = kind if isinstance(kind, dict) else {"": kind}
            varying = [layer for layer, name in kinds.items() if name == "longrope" or "dynamic" in str(name)]
            for prefix in (f"{layer}_" if layer else "" for layer in varying):
                if (first := getattr(part, f"{prefix}original_inv_freq", None)) is not None:
                    undo.enter_context(patch.dict(part._buffers, {f"{prefix}inv_freq": first}))
            if varying:
                fixed = dict.fromkeys(kinds, "default") if isinstance(kind, dict) else "default"
                undo.enter_context(patch.object(part, "rope_type", fixed))
        yield
