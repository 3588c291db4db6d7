"""What `precision=` may be, and how it meets the choice that a file stores. Imports no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from tico.errors import FileFormatError, InputError
from tico.ir import Model, ops
from tico.ir.digits import leads_to_digits
from tico.ir.quantized import quantized_weights

Precision = str | Mapping[str, str]
"""A format, "auto" for the stored choice, or formats by module path, where "" is the whole model."""

FORMATS = ("fp32", "bf16", "bfp8", "fast", "bfp4")
"""From the most accurate to the least."""

_TOPIC = "precision"
_LAYERS = {
    *(ops.FULLY_CONNECTED, ops.BATCH_MATMUL, ops.CONV_2D, ops.CONV_3D, ops.TRANSPOSE_CONV),
    *(ops.EXPERTS_IN, ops.EXPERTS_OUT),
}
_TILE_NUMBERS = 1024


class _NotGiven(str):
    """Equal to "bf16", but told from it by identity: only an explicit precision overrules a stored one."""


DEFAULT: str = _NotGiven("bf16")


def lineage(module: str) -> list[str]:
    """The path and those of its parents, down to ""."""
    parts = module.split(".") if module else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def format_of(module: str, formats: Mapping[str, str]) -> str:
    """The longest path decides."""
    return next(formats[path] for path in lineage(module) if path in formats)


def smallest(formats: Mapping[str, str]) -> str:
    return max(formats.values(), key=FORMATS.index)


def summary(formats: Mapping[str, str]) -> str:
    counts = Counter(name for module, name in formats.items() if module)
    parts = [f"{name} in {counts[name]} module{'s' * (counts[name] > 1)}" for name in FORMATS if name in counts]
    return ", ".join([*parts, f"otherwise {formats['']}"]) if parts else formats[""]


def formats_for(model: Model, precision: Precision = DEFAULT) -> dict[str, str]:
    """Checked formats by module path, always with one for ""."""
    if precision is not DEFAULT and precision != "auto":
        return _checked(model, precision)
    formats = stored(model)
    if formats is None and precision is not DEFAULT:
        raise InputError(
            'precision="auto" is the choice that the file stores, and it stores none. '
            "Make one with `tt-export MODEL --precision auto` or tico.choose_precision()."
        )
    return formats or _for_quantized_weights(model)


def _for_quantized_weights(model: Model) -> dict[str, str]:
    """`bfp8` for the modules whose matrices the file holds quantised, and `bf16` for all others."""
    layers: dict[str, list[bool]] = {}
    for graph in (graph for entry in model.entries.values() for graph in entry.graph.graphs()):
        weights = quantized_weights(graph)
        for node in (node for node in graph.nodes if weights and node.op in _LAYERS):
            sizes = [x.numel for x in node.inputs[1:] if x.rank > 1 and (x.data is not None or x in weights)]
            if sizes:
                is_quantized = any(x.rank > 1 and x in weights for x in node.inputs)
                # Block floats save nothing within one tile, and would move a quantised result by further steps.
                suits = is_quantized and int(sizes[0]) >= _TILE_NUMBERS and not leads_to_digits(node.output)
                layers.setdefault(node.source.module, []).append(suits)
    formats = {module: "bfp8" if all(suit) else "bf16" for module, suit in layers.items()}
    if len(set(formats.values())) < 2:
        return {"": next(iter(formats.values()), "bf16")}
    usual = formats.pop("", None) or Counter(formats.values()).most_common(1)[0][0]
    # A module is named if it differs from the rest, or from a module that holds it.
    named = {path for path, name in formats.items() if name != usual}
    return {"": usual} | {path: name for path, name in formats.items() if not named.isdisjoint(lineage(path))}


def stored(model: Model) -> dict[str, str] | None:
    if _TOPIC not in model.settings:
        return None
    setting = model.settings[_TOPIC]
    formats = setting.get("formats") if isinstance(setting, dict) else None
    if not isinstance(formats, dict) or not all(name in FORMATS for name in formats.values()):
        raise FileFormatError("The file stores a precision that this release does not know. Give one explicitly.")
    return {"": "bf16", **formats}


def store(model: Model, precision: Precision, **notes: Any) -> None:
    model.settings[_TOPIC] = {"formats": _checked(model, precision), **notes}


def parsed(words: Iterable[str]) -> Precision:
    """From the command line's FORMAT and MODULE=FORMAT."""
    formats: dict[str, str] = {}
    for word in words:
        module, _, name = word.rpartition("=")
        if formats.setdefault(module, name) != name:
            raise InputError(f"--precision gives {module or 'the model'} both {formats[module]} and {name}. Keep one.")
        if name not in FORMATS and word != "auto":
            raise InputError(
                f"--precision is {word!r}. Give auto, or FORMAT or MODULE=FORMAT with: {', '.join(FORMATS)}."
            )
    if formats.get("") == "auto" and len(formats) > 1:
        raise InputError("--precision auto takes no overrides. Give a format in its place.")
    return formats[""] if list(formats) == [""] else formats or DEFAULT


def _checked(model: Model, precision: Precision) -> dict[str, str]:
    formats = {"": "bf16", **precision} if isinstance(precision, Mapping) else {"": precision}
    for module, name in formats.items():
        if name not in FORMATS:
            whose = f" of {module!r}" if module else ""
            raise InputError(f"precision{whose} is {name!r}. Choose one of: {', '.join(FORMATS)}.")
    if len(formats) > 1:
        _require_modules(model, formats)
    return formats


def _require_modules(model: Model, paths: Iterable[str]) -> None:
    modules = {node.source.module for entry in model.entries.values() for node in entry.graph.all_nodes()}
    known = sorted({path for module in modules for path in lineage(module)} - {""})
    for path in paths:
        if path != "" and path not in known:
            near = get_close_matches(str(path), known) or [name for name in known if "." not in name][:8]
            raise InputError(
                f"precision names the module {path!r}, and no operator of the model is from there. Give a path as "
                f'named_modules() has it, or "" for the whole model{", such as: " if near else ""}{", ".join(near)}.'
            )
