"""What a file for generation holds beside its entry points."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tico.errors import FileFormatError, InputError
from tico.generation.entries import STEP
from tico.ir import DType, Entry, Model, Tree, Type
from tico.ir.dims import as_linear

TOPIC = "generation"
SEQ2SEQ = "seq2seq"
"""The further settings of an encoder-decoder."""
TOKENIZER = "tokenizer.json"

PAGE_SIZE = 32
GRAIN = 128
"""A chip attends in chunks of this many tokens, so caches are rounded up to it, and prefill starts at its multiples."""


@dataclass(frozen=True)
class Switch:
    """Sequences above `length` have other rotary frequencies."""

    length: int
    grows: bool
    """Whether those differ from one length to the next."""
    refills: bool
    """Whether a sequence that grows past it is computed again from its start."""


@dataclass(frozen=True)
class Settings:
    cache_size: int
    stop_tokens: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    """The variables of the chat template, such as `bos_token`."""
    longest: int | None = None
    """The most tokens in one sequence, if the model has a limit."""
    switch: Switch | None = None

    @property
    def room_of_signatures(self) -> int:
        """The tokens that `prefill` and `decode` take. They have the rotary frequencies of short sequences only."""
        return min(self.cache_size, self.switch.length) if self.switch else self.cache_size


def _is_text(item: Any) -> bool:
    return isinstance(item, str) and item.encode(errors="replace").decode() == item


def _is_count(item: Any) -> bool:
    return type(item) is int and item > 0


def _is_switch(item: Any) -> bool:
    return isinstance(item, dict) and {key: type(part) for key, part in item.items()} == Switch.__annotations__


_CHECKS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "cache_size": ("a number of tokens", _is_count),
    "stop_tokens": ("a list of tokens", lambda item: isinstance(item, list) and all(type(n) is int for n in item)),
    "chat_template": ("text or null", lambda item: item is None or _is_text(item)),
    "special_tokens": ("text by name", lambda item: isinstance(item, dict) and all(map(_is_text, item.values()))),
    "longest": ("a number of tokens or null", lambda item: item is None or _is_count(item)),
    "switch": ("a length with two flags, or null", lambda item: item is None or _is_switch(item)),
}
_SINCE_PAGES = {"longest": None, "switch": None}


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


def _is_paged_step(entry: Entry, has_switch: bool, vocabulary: Any) -> bool:
    inputs, outputs = entry.graph.inputs, entry.graph.outputs
    ranks = {"input_ids": 2, "position": 1, "last": 1, "pages": 2, **({"length": 1} if has_switch else {})}
    if [(x.name, x.rank, x.dtype) for x in inputs] != [(*pair, DType.INT64) for pair in ranks.items()]:
        return False
    sequences, dims = inputs[0].shape[0], {dim for x in inputs for dim in x.shape}
    is_dynamic = len(dims) == 3 and all((linear := as_linear(dim)) and linear[1:] == (1, 0) for dim in dims)
    gives_logits = [x.shape for x in outputs] == [(sequences, vocabulary)] and outputs[0].dtype.is_float
    return is_dynamic and gives_logits and all(x.shape[0] == sequences for x in inputs)


def cache_shape(model: Model) -> tuple[int, int]:
    """The number of pages, and the tokens in each. A file without `step` has one page, which is its whole cache."""
    shape = next((data.shape for data in model.state.values() if len(data.shape) == 4), (0,) * 4)
    return shape[0], shape[2]


def _faults(model: Model, stored: Any) -> Iterator[str]:
    """What is wrong with the settings. Take only the first fault, since each check relies on those before it."""
    if not isinstance(stored, dict):
        yield "they are no table"
    stored = _SINCE_PAGES | stored
    for name, (expected, check) in _CHECKS.items():
        if name not in stored or not check(stored[name]):
            yield f"{name} is not {expected}"
    (pages, page_size), size = cache_shape(model), stored["cache_size"]
    if not (size <= (pages - 1) * page_size if STEP in model.entries else size == page_size):
        yield "cache_size is not the size of the cache"
    if SEQ2SEQ in model.settings:
        return  # `seq2seq_of` checks its entry points
    for name, most_tokens, positions in (("prefill", size, 2), ("decode", 1, 1)):
        if not _is_step(model.entries.get(name), most_tokens, positions):
            yield f"the entry point {name} is missing, or is no step of generation"
    vocabulary = model.entries["decode"].graph.outputs[0].shape[1]
    if STEP in model.entries and not _is_paged_step(model.entries[STEP], bool(stored["switch"]), vocabulary):
        yield f"the entry point {STEP} is no step over a paged cache"
    if TOKENIZER not in model.assets:
        yield "there is no tokenizer"


def settings_of(model: Model) -> Settings:
    if TOPIC not in model.settings and SEQ2SEQ in model.settings:
        raise InputError("This file takes sound, and no prompt. Use tico.pipeline(), or `tt-export predict`.")
    if TOPIC not in model.settings:
        raise InputError(
            "This file was not exported for generation. Export with --task generate, or tico.convert_for_generation()."
        )
    if fault := next(_faults(model, model.settings[TOPIC]), None):
        raise FileFormatError(f"The file's generation settings are damaged ({fault}). Export it again.")
    stored: dict[str, Any] = {name: model.settings[TOPIC].get(name) for name in _CHECKS}
    stored["switch"] = stored["switch"] and Switch(**stored["switch"])
    return Settings(**stored)
