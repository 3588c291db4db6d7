"""The arguments of one call of a model, from the ways in which users give them."""

from collections.abc import Mapping
from typing import Any

Examples = tuple[tuple[Any, ...], dict[str, Any]]


def as_tuple(items: Any) -> tuple[Any, ...]:
    """The items of a tuple or a list. Anything else is a lone item."""
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def as_call(args: Any, kwargs: Mapping[str, Any] | None = None) -> Examples:
    return as_tuple(args), dict(kwargs or {})


def split_examples(examples: Any) -> Examples:
    """From the arguments, `(args, kwargs)`, a dict of keywords, or one tensor."""
    if isinstance(examples, Mapping):
        return (), dict(examples)
    args = as_tuple(examples)
    is_pair = len(args) == 2 and isinstance(args[0], tuple | list) and isinstance(args[1], Mapping)
    return as_call(*args) if is_pair else (args, {})
