"""Writing Python. Text from a model gets in only through `repr` or `comment`, so it never becomes code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from tico.errors import InputError
from tico.program.specs import format_argument

_WIDTH = 120
INDENT = "    "


def one_line(text: object) -> str:
    """With line breaks and other unprintable characters spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def comment(text: str) -> str:
    return f"# {one_line(text)}"


def call_lines(start: str, args: Sequence[Any], kwargs: Mapping[str, Any], depth: int) -> list[str]:
    """`start(arguments)`, on one line if that fits at `depth` indents."""
    parts = [*map(format_argument, args), *(f"{key}={format_argument(item)}" for key, item in kwargs.items())]
    line = f"{start}({', '.join(parts)})"
    if len(INDENT * depth + line) <= _WIDTH:
        return [line]
    return [f"{start}(", *(f"{INDENT}{part}," for part in parts), ")"]


def block(lines: Iterable[str], depth: int) -> str:
    return "\n".join(line and INDENT * depth + line for line in lines)


def filled(template: str, **parts: object) -> str:
    """One of this package's templates. What is put in is not searched for further fields."""
    text = resources.files("tico.standalone").joinpath(template).read_text(encoding="utf-8")
    return Template(text).substitute(parts)


def prepare_folder(folder: Path, names: Iterable[str], force: bool) -> None:
    """People edit what we write there, so it is not overwritten unasked."""
    taken = [name for name in names if (folder / name).exists()]
    if taken and not force:
        raise InputError(f"{folder} already has {', '.join(taken)}. Choose another folder, or overwrite with --force.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from error
