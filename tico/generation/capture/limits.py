"""How long a model's sequences may be, and where it starts to compute otherwise."""

from collections.abc import Sequence
from typing import Any

from tico.errors import InputError
from tico.generation.capture.rope import Rotary

_DEFAULT_CACHE_SIZE = 1024


def longest_of(config: Any, rotaries: Sequence[Rotary], follows_them: bool) -> int | None:
    if rotaries:
        return min(rotary.longest if follows_them else rotary.switch for rotary in rotaries)
    positions = getattr(config, "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def cache_size_for(longest: int | None, asked: int | None) -> int:
    if asked is None:
        return min(_DEFAULT_CACHE_SIZE, longest or _DEFAULT_CACHE_SIZE)
    if not isinstance(asked, int) or asked < 2:
        raise InputError(f"The cache size is {asked!r}. Give a number of tokens, 2 or more.")
    if longest and asked > longest:
        raise InputError(
            f"A cache of {asked} tokens is beyond the positions that the model has, by its max_position_embeddings "
            f"and its rotary scaling. Give {longest} or less."
        )
    return asked


def switches(config: Any) -> list[int]:
    """Every length that the configuration names, for the check after an export to cross."""
    settings = getattr(config, "rope_parameters", None) or {}
    rotary = [one for one in (settings, *settings.values()) if isinstance(one, dict)]
    lengths = [one.get("original_max_position_embeddings") for one in rotary]
    names = "sliding_window", "attention_chunk_size", "floor_scale", "max_position_embeddings"
    return [int(length) for length in (*lengths, *(getattr(config, name, None) for name in names)) if length]
