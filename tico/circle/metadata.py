"""The form of our metadata's JSON. What it says about a subgraph is checked where that is read."""

import json
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

from tico.circle.limits import within
from tico.ir import DType, GraphError


class Each(NamedTuple):
    """An object with any keys, whose values have one form."""

    form: Any


def _is_index(item: Any) -> bool:
    return type(item) is int and item >= 0


def _is_bit(item: Any) -> bool:
    return type(item) is int and item in (0, 1)


def _is_dtype(item: Any) -> bool:
    return any(item == dtype.value for dtype in DType)


def _is_optional_text(item: Any) -> bool:
    return item is None or type(item) is str


# A form is a type, a test, [the form of each item], (the form of each place), or {a key: its form}.
# A key that ends in "?" may be missing. Keys that are not named are left for later releases.
_STORED = Each((_is_index, _is_dtype, [_is_index]))
_OPERATORS = {"sources": [_is_index], "spans": [(str, dict, [_is_index], [_is_index])]}
_ENTRY = {
    "parameters": [(str, list, bool)],
    "result": list,
    "shapes": [list],
    "conditions": list,
    "written_inputs": [(_is_index, _is_index)],
    "state": [str],
    **_OPERATORS,
    "halves?": {"inputs": [(_is_index, _is_dtype)], "outputs": [(_is_index, _is_dtype)]},
    "trimmed?": [_is_index],
    "defaults?": [(_is_index, _is_bit)],
}
_GENERATION = {
    "cache_size": _is_index,
    "stop_tokens": [int],
    "chat_template": _is_optional_text,
    "special_tokens": Each(str),
    "longest?": lambda item: item is None or _is_index(item),
    "switch?": lambda item: item is None or type(item) is dict,
}
_SEQ2SEQ = {
    **dict.fromkeys(("longest_source", "longest_answer", "source_vocabulary"), _is_index),
    "position_bias": bool,
    "rules": {
        **dict.fromkeys(("start", "fewest_tokens", "most_tokens", "no_repeat", "no_copy"), _is_index),
        **{name: [_is_index] for name in ("ends", "forced_first", "forced_last", "suppressed", "suppressed_first")},
        "banned": [[_is_index]],
        "repetition_penalty": float,
    },
}
_TASK = {
    "name": str,
    "text?": {
        "max_tokens": _is_index,
        "vocabulary": _is_index,
        "pad_token": lambda item: item is None or _is_index(item),
        "cut": lambda item: item in ("left", "right"),
    },
    "image?": {"processor": str, "options": dict},
    "sound?": Each(_is_index),
    "speech?": {
        **dict.fromkeys(("languages", "tasks"), Each(_is_index)),
        **dict.fromkeys(("language", "task"), _is_optional_text),
        "no_timestamps": _is_index,
        "latest_start": lambda item: item is None or _is_index(item),
    },
    "prompts?": Each(str),
    "default_prompt?": _is_optional_text,
    "labels?": [str],
    "activation?": str,
}
NOTES_FORM = {
    "format": lambda item: _is_index(item) and item > 0,
    "entries": [_ENTRY],
    "subgraphs?": [_OPERATORS],
    "sources": [(str, int, str, str, str)],
    "float32?": [_is_index],
    "quantized?": bool,
    "state": _STORED,
    "zeros?": Each((_is_dtype, [_is_index])),
    "assets": _STORED,
    "settings": {
        "precision?": {"formats": Each(str)},
        "task?": _TASK,
        "generation?": _GENERATION,
        "seq2seq?": _SEQ2SEQ,
        "quantize?": {"format": str},
    },
}

_SINCE_VERSION = dict.fromkeys(("subgraphs", "trimmed", "defaults", "float32", "fast", "zeros", "task", "quantized"), 2)
"""The keys that change what a call gives. An earlier release would pass them over."""

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


def _misfit(item: Any, form: Any) -> str | None:
    """The path to the first part of `item` that lacks its form, if any."""
    kind = type(form)
    if kind is type:
        return None if type(item) is form else ""
    if kind is list and type(item) is list:
        parts: Any = ((place, part, form[0]) for place, part in enumerate(item))
    elif kind is tuple and type(item) is list and len(item) == len(form):
        parts = zip(range(len(form)), item, form)
    elif kind is Each and type(item) is dict:
        parts = ((key, part, form.form) for key, part in item.items())
    elif kind is dict and type(item) is dict:
        keys = {key.rstrip("?"): inner for key, inner in form.items() if key[-1] != "?" or key[:-1] in item}
        parts = ((key, item.get(key, ...), inner) for key, inner in keys.items())
    else:
        return None if callable(form) and form(item) else ""
    for key, part, inner in parts:
        if (way := _misfit(part, inner)) is not None:
            return f"[{key!r:.60}]{way}"
    return None


def version_needed(notes: dict[str, Any]) -> int:
    keys = (key for part in (notes, *notes["entries"], notes["settings"]) for key in part)
    precisions = notes["settings"].get("precision", {}).get("formats", {}).values()
    return max((_SINCE_VERSION.get(word, 1) for word in (*keys, *precisions)), default=1)


def _depth(text: bytes) -> int:
    """How deep the JSON is nested. It is counted before parsing, since the parser recurses."""
    outside_strings = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    brackets = b"".join(outside_strings).translate(None, _NOT_BRACKETS)
    return max(accumulate(map(_STEPS.__getitem__, brackets)), default=0)


def parse_notes(text: bytes, check_version: Callable[[Any], None]) -> dict[str, Any]:
    within("json", _depth(text))
    try:
        notes = json.loads(text.decode())
    except ValueError as error:
        raise GraphError(f"its metadata is no JSON ({error})") from error
    if isinstance(notes, dict):
        check_version(notes.get("format"))
    if (way := _misfit(notes, NOTES_FORM)) is not None:
        raise GraphError(f"its metadata{way} is missing or of a wrong kind")
    return notes
