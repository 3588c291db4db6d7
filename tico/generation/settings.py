"""What a file for generation holds beside its two entry points."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tico.errors import FileFormatError, InputError
from tico.ir import DType, Entry, Model, Tree, Type

TOPIC = "generation"
TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Settings:
    cache_size: int
    stop_tokens: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    """The variables of the chat template, such as `bos_token`."""


def _is_text(item: Any) -> bool:
    return isinstance(item, str) and item.encode(errors="replace").decode() == item


_CHECKS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "cache_size": ("a number of tokens", lambda item: type(item) is int and item > 0),
    "stop_tokens": ("a list of tokens", lambda item: isinstance(item, list) and all(type(n) is int for n in item)),
    "chat_template": ("text or null", lambda item: item is None or _is_text(item)),
    "special_tokens": ("text by name", lambda item: isinstance(item, dict) and all(map(_is_text, item.values()))),
}


def _is_step(entry: Entry | None, most_tokens: int, positions: int) -> bool:
    """Whether it takes tokens and so many positions, in order, and gives one row of logits."""
    if entry is None or len(entry.graph.inputs) != 1 + positions or not entry.graph.outputs:
        return False
    (ids, *rest), logits = entry.graph.inputs, entry.graph.outputs[0]
    trees = [parameter.tree for parameter in entry.parameters if not parameter.keyword_only]
    if [entry.result, *trees] != [Tree("tensor", place) for place in (0, *range(1 + positions))]:
        return False
    rows = all(x.rank == 2 and x.shape[0] == 1 and type(x.shape[1]) is int and x.shape[1] > 0 for x in (ids, logits))
    takes = ids.dtype is DType.INT64 and all(x.type == Type((1,), DType.INT64) for x in rest)
    return rows and takes and logits.dtype.is_float and ids.static_shape[1] <= most_tokens


def _faults(model: Model, stored: Any) -> Iterator[str]:
    """What is wrong with the settings. Take only the first fault, since each check relies on those before it."""
    if not isinstance(stored, dict):
        yield "they are no table"
    for name, (expected, check) in _CHECKS.items():
        if name not in stored or not check(stored[name]):
            yield f"{name} is not {expected}"
    if (stored["cache_size"],) not in (data.shape[2:3] for data in model.state.values()):
        yield "cache_size is not the size of the cache"
    for name, most_tokens, positions in (("prefill", stored["cache_size"], 2), ("decode", 1, 1)):
        if not _is_step(model.entries.get(name), most_tokens, positions):
            yield f"the entry point {name} is missing, or is no step of generation"
    if TOKENIZER not in model.assets:
        yield "there is no tokenizer"


def settings_of(model: Model) -> Settings:
    if TOPIC not in model.settings:
        raise InputError(
            "This file was not exported for generation. Export with --task generate, or tico.convert_for_generation()."
        )
    if fault := next(_faults(model, model.settings[TOPIC]), None):
        raise FileFormatError(f"The file's generation settings are damaged ({fault}). Export it again.")
    return Settings(**{name: model.settings[TOPIC][name] for name in _CHECKS})
