"""Between text and tokens, with nothing but what the file holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, cast

import numpy as np
from torch import Tensor

from tico.errors import FileFormatError, InputError
from tico.generation.settings import TOKENIZER, Settings
from tico.generation.template import rendered
from tico.ir import Model

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MOST_STOPS, _LONGEST_STOP = 64, 1024


@contextmanager
def _blaming_the_tokenizer() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, FileFormatError):
        raise
    except BaseException as error:  # a Rust panic in tokenizers does not derive from Exception
        raise FileFormatError(
            f"Cannot read the file's tokenizer: {error}. Upgrade tokenizers, or export again."
        ) from error


def tokenizer_of(model: Model) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError("Generating text needs the tokenizers package. Run: pip install tokenizers") from error
    with _blaming_the_tokenizer():
        tokenizer = Tokenizer.from_buffer(b"".join(model.assets[TOKENIZER].chunks()))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(
    tokenizer: Any, settings: Settings, prompt: Prompt, chat: bool | None, variables: Mapping[str, Any]
) -> list[int]:
    """`variables` are for the chat template."""
    is_text, is_tokens = isinstance(prompt, str), _is_tokens(prompt)
    if not (is_text or (is_tokens and not chat) or (_is_conversation(prompt) and chat is not False)):
        raise InputError(
            'A prompt is a string, a list of token ids, or a chat such as [{"role": "user", "content": "Hi"}].'
        )
    is_chat = not is_tokens and (chat or not is_text or (chat is None and settings.chat_template is not None))
    if variables and not is_chat:
        raise InputError("tools and template_args are for the chat template, which this prompt does not go through.")
    if is_tokens:
        return list(map(int, cast(Sequence[int], prompt)))
    messages = [{"role": "user", "content": prompt}] if is_text else prompt
    text = rendered(settings, messages, variables) if is_chat else str(prompt)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt is not valid Unicode. Give it in UTF-8.") from error
    with _blaming_the_tokenizer():
        return tokenizer.encode(text, add_special_tokens=not is_chat).ids


def is_one_prompt(item: Any) -> bool:
    return isinstance(item, str | Mapping) or _is_tokens(item) or _is_conversation(item)


def _is_tokens(prompt: Any) -> bool:
    items = prompt.tolist() if isinstance(prompt, Tensor | np.ndarray) else prompt
    return isinstance(items, list | tuple) and bool(items) and all(isinstance(n, Integral) for n in items)


def _is_conversation(prompt: Any) -> bool:
    if not isinstance(prompt, Sequence) or not prompt:
        return False
    return all(isinstance(one, Mapping) and "role" in one and one.keys() & {"content", "tool_calls"} for one in prompt)


class Detokenizer:
    """Gives text as it becomes certain. A token's text can depend on earlier ones, or be part of a character."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = list(prompt)
        self._settled = len(prompt)
        """The tokens before this place are context, and end with a whole character."""
        self._given = len(self._text())

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._text()
        piece = self._new(text.rstrip(_INCOMPLETE))
        if piece and not text.endswith(_INCOMPLETE):
            self._drop_context()
        return piece

    def rest(self) -> str:
        return self._new(self._text())

    def _drop_context(self) -> None:
        """So that a token costs the same however long the text is. The latest piece stays as context."""
        del self._tokens[: self._settled]
        self._settled, self._given = len(self._tokens), len(self._text())

    def _text(self) -> str:
        with _blaming_the_tokenizer():
            return self._tokenizer.decode(self._tokens)

    def _new(self, text: str) -> str:
        piece = text[self._given :]
        self._given += len(piece)
        return piece


class StopStrings:
    """Ends a text at the first of them. What may be the start of one is held back."""

    def __init__(self, stops: str | Sequence[str]) -> None:
        self._stops = [stops] if isinstance(stops, str) else [] if stops is None else stops
        fits = isinstance(self._stops, Sequence) and len(self._stops) <= _MOST_STOPS
        if not fits or not all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in self._stops):
            raise InputError(f"stop takes up to {_MOST_STOPS} strings, each of 1 to {_LONGEST_STOP} characters.")
        self._held = ""
        self.found = False

    def add(self, piece: str, is_last: bool) -> str:
        text = self._held + piece
        places = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        self.found = bool(places)
        if places or is_last or not self._stops:
            return text[: min(places, default=None)]
        starts = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in self._stops))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]
