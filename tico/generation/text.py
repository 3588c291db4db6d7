"""Between text and tokens, with nothing but what the file holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tico.errors import FileFormatError, InputError
from tico.generation.settings import TOKENIZER, Settings
from tico.generation.template import rendered
from tico.ir import Model

Prompt = str | Sequence[Mapping[str, Any]]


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


def encode(tokenizer: Any, settings: Settings, prompt: Prompt, chat: bool | None) -> list[int]:
    is_text = isinstance(prompt, str)
    if not is_text and (chat is False or not _is_conversation(prompt)):
        raise InputError('A prompt is a string, or for a chat a list such as [{"role": "user", "content": "Hello"}].')
    is_chat = chat or not is_text or (chat is None and settings.chat_template is not None)
    text = rendered(settings, [{"role": "user", "content": prompt}] if is_text else prompt) if is_chat else str(prompt)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt is not valid Unicode. Give it in UTF-8.") from error
    with _blaming_the_tokenizer():
        return tokenizer.encode(text, add_special_tokens=not is_chat).ids


def _is_conversation(prompt: Any) -> bool:
    if not isinstance(prompt, Sequence) or not prompt:
        return False
    return all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in prompt)


class Detokenizer:
    """Gives text as it becomes certain. A token's text can depend on earlier ones, or be part of a character."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = list(prompt)
        self._given = len(self._text())

    def add(self, token: int) -> str:
        self._tokens.append(token)
        return self._new(self._text().rstrip("\N{REPLACEMENT CHARACTER}"))

    def rest(self) -> str:
        return self._new(self._text())

    def _text(self) -> str:
        with _blaming_the_tokenizer():
            return self._tokenizer.decode(self._tokens)

    def _new(self, text: str) -> str:
        piece = text[self._given :]
        self._given += len(piece)
        return piece
