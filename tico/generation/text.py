"""Between text and tokens, with nothing but what the file holds."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from tico.errors import FileFormatError, InputError
from tico.generation.settings import TOKENIZER, Settings
from tico.ir import Model

Prompt = str | Sequence[Mapping[str, Any]]

# transformers' own tag, which marks the assistant's words for training and prints them unchanged.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def tokenizer_of(model: Model) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError("Generating text needs the tokenizers package. Run: pip install tokenizers") from error
    try:
        tokenizer = Tokenizer.from_buffer(b"".join(model.assets[TOKENIZER].chunks()))
    except Exception as error:
        raise FileFormatError(
            f"Cannot read the file's tokenizer: {error}. Upgrade tokenizers, or export again."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(tokenizer: Any, settings: Settings, prompt: Prompt, chat: bool | None) -> list[int]:
    is_text = isinstance(prompt, str)
    if not is_text and (chat is False or not _is_conversation(prompt)):
        raise InputError('A prompt is a string, or for a chat a list such as [{"role": "user", "content": "Hello"}].')
    is_chat = chat or not is_text or (chat is None and settings.chat_template is not None)
    text = _rendered(settings, [{"role": "user", "content": prompt}] if is_text else prompt) if is_chat else str(prompt)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt is not valid Unicode. Give it in UTF-8.") from error
    return tokenizer.encode(text, add_special_tokens=not is_chat).ids


def _is_conversation(prompt: Any) -> bool:
    if not isinstance(prompt, Sequence) or not prompt:
        return False
    return all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in prompt)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    item: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(item, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _rendered(settings: Settings, messages: Any) -> str:
    if settings.chat_template is None:
        raise InputError("The model has no chat template. Give the prompt as plain text.")
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
    source = _GENERATION_TAG.sub(
        lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], settings.chat_template
    )
    variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return sandbox.from_string(source).render(settings.special_tokens | variables)
    except Exception as error:
        raise InputError(
            f"The model's chat template failed: {error}. Change the messages, or give plain text with chat=False "
            "(--no-chat)."
        ) from error


class Detokenizer:
    """Gives text as it becomes certain. A token's text can depend on earlier ones, or be part of a character."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._tokens = list(prompt)
        self._given = len(tokenizer.decode(self._tokens))

    def add(self, token: int) -> str:
        self._tokens.append(token)
        return self._new(self._tokenizer.decode(self._tokens).rstrip("\N{REPLACEMENT CHARACTER}"))

    def rest(self) -> str:
        return self._new(self._tokenizer.decode(self._tokens))

    def _new(self, text: str) -> str:
        piece = text[self._given :]
        self._given += len(piece)
        return piece
