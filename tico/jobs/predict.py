"""`tt-export predict FILE INPUT...`."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tico.errors import InputError, TicoError
from tico.runtime.session import loaded_model
from tico.support.files import map_file
from tico.support.terminal import printable
from tico.tasks.media.texts import decoded
from tico.tasks.pipeline import answer_all
from tico.tasks.task import Task

_LIKE_A_FILE = re.compile(r"(\S+|[^\n]*/[^/\n]+)\.(txt|text|md|rst|csv|tsv|json|jsonl|log)", re.IGNORECASE)
_LONGEST_TITLE = 70


@dataclass
class Prediction:
    source: str
    """The text as it was typed, or the file's name, with the line's number if it is one line of it."""
    title: str
    item: Any = None
    answer: Any = None
    """It may be a TicoError."""

    @property
    def has_failed(self) -> bool:
        return isinstance(self.answer, TicoError)


def _quoted(text: str) -> str:
    line = " ".join(text[: 10 * _LONGEST_TITLE].split())
    return f'"{line if len(line) <= _LONGEST_TITLE else line[: _LONGEST_TITLE - 3] + "..."}"'


def _names_a_file(word: str) -> bool:
    """Also one that is missing: a mistyped name would otherwise get an answer, as a text."""
    exists = os.path.exists(word) and (os.sep in word or not os.path.isdir(word))
    return word == "-" or exists or (len(word) < 1024 and bool(_LIKE_A_FILE.fullmatch(word)))


def _read(word: str, task: Task, literal: bool, by_line: bool) -> Iterator[Prediction]:
    name = "standard input" if word == "-" else word
    if not task.takes_text:
        yield Prediction(word, name, sys.stdin.buffer.read() if word == "-" else word)
    elif literal or not _names_a_file(word):
        yield Prediction(word, _quoted(word), word)
    else:
        try:
            text = decoded(sys.stdin.buffer.read() if word == "-" else map_file(word), name)
        except InputError as error:
            advice = "" if word == "-" or os.path.exists(word) else " If it is the text itself, add --text."
            yield Prediction(word, name, answer=InputError(f"{error}{advice}"))
            return
        if not by_line:
            yield Prediction(word, name, text.strip())
            return
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if line:
                yield Prediction(f"{word}:{number}", f"{name}:{number} {_quoted(line)}", line)


def predict(
    task: Task, words: Sequence[str], options: dict[str, Any], literal: bool = False, by_line: bool = False
) -> list[Prediction]:
    """`words` are texts and names of files. Those of a task that compares with a query start with that."""
    if not task.takes_text and (literal or by_line):
        raise InputError("--text and --lines are for a model of text, and this one takes files.")
    queries = [next(_read(word, task, literal, False)) for word in words[: task.takes_query]]
    if not words[len(queries) :]:
        raise InputError("Give the query first, and then the documents.")
    if queries and queries[0].has_failed:
        raise queries[0].answer
    found = [one for word in words[len(queries) :] for one in _read(word, task, literal, by_line)]
    readable = [one for one in found if not one.has_failed]
    items, _ = task.items(*(query.item for query in queries), [one.item for one in readable])
    for one, answer in zip(readable, answer_all(task, items, options, lambda place: readable[place].title)):
        one.answer = answer
    return found


def as_json(task: Task, predictions: Sequence[Prediction]) -> str:
    """A list in the order of the inputs, with one of them on each line."""

    def record(one: Prediction) -> dict[str, Any]:
        if one.has_failed:
            return {"error": str(one.answer)}
        return task.record(one.answer) if _gives_numbers(task) else {}

    return "[\n" + ",\n".join(json.dumps({"input": one.source, **record(one)}) for one in predictions) + "\n]"


def as_text(task: Task, predictions: Sequence[Prediction]) -> str:
    answered = [one for one in predictions if not one.has_failed]
    if not _gives_numbers(task):
        return f"The real ttnn accepted every call for {len(answered)} inputs, on its mock. The mock gives no numbers."
    lines = []
    for place in task.shown([one.answer for one in answered]):
        lines += [answered[place].title, *(f"  {line}" for line in task.lines(answered[place].answer))]
    return "\n".join(printable(line.expandtabs()) for line in lines)


def _gives_numbers(task: Task) -> bool:
    return loaded_model(task.session).capabilities.gives_numbers
