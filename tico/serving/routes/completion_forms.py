"""How the two completion routes spell a choice, whole or as a part of a stream."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tico.generation.sampling import Logprobs

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""The alphabet of byte-level tokenizers."""


class Form(ABC):
    id_prefix: str
    whole: str
    chunk: str
    """The `object` of a response, and of an event in a stream."""

    def __init__(self, tokenizer: Any, has_logprobs: bool) -> None:
        self._tokenizer, self.has_logprobs = tokenizer, has_logprobs

    @abstractmethod
    def opening(self, index: int) -> dict[str, Any] | None:
        """What a stream starts with."""

    @abstractmethod
    def text(self, index: int, text: str, is_whole: bool) -> dict[str, Any]: ...

    @abstractmethod
    def logprobs(self, index: int, scores: Sequence[Logprobs]) -> dict[str, Any]:
        """For the choice's next tokens."""

    @cached_property
    def _context(self) -> tuple[list[int], int]:
        """Some tokenizers drop the space before a first token, so each is decoded after another."""
        tokens = self._tokenizer.encode("a", add_special_tokens=False).ids
        return tokens, len(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _bytes(self, token: int) -> bytes:
        """A token may be a part of a character."""
        before, length = self._context
        text = self._tokenizer.decode([*before, token], skip_special_tokens=False)[length:]
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = self._tokenizer.id_to_token(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, name))
        return text.encode()


def _spelled(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


class TextForm(Form):
    id_prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Any, has_logprobs: bool, echoes: Sequence[str]) -> None:
        super().__init__(tokenizer, has_logprobs)
        self._echoes = echoes
        self._offsets: Counter[int] = Counter()

    def opening(self, index: int) -> dict[str, Any] | None:
        return {"text": self._echoes[index]} if self._echoes[index] else None

    def text(self, index: int, text: str, is_whole: bool) -> dict[str, Any]:
        return {"text": self._echoes[index] + text if is_whole else text}

    def logprobs(self, index: int, scores: Sequence[Logprobs]) -> dict[str, Any]:
        tokens, offsets = [self._bytes(score.token) for score in scores], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token)  # the bytes that start a character
        return {
            "tokens": list(map(_spelled, tokens)),
            "token_logprobs": [max(score.logprob, _IMPOSSIBLE) for score in scores],
            "top_logprobs": list(map(self._top, scores)),
            "text_offset": offsets,
        }

    def _top(self, score: Logprobs) -> dict[str, float]:
        """With the chosen token. Of two that are spelled alike, the likelier stands."""
        top: dict[str, float] = {}
        for token, logprob in (score.top | {score.token: score.logprob}).items():
            top.setdefault(_spelled(self._bytes(token)), max(logprob, _IMPOSSIBLE))
        return top


class ChatForm(Form):
    id_prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}}

    def text(self, index: int, text: str, is_whole: bool) -> dict[str, Any]:
        if is_whole:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"content": text} if text else {}}

    def logprobs(self, index: int, scores: Sequence[Logprobs]) -> dict[str, Any]:
        content = [
            self._scored(score.token, score.logprob)
            | {"top_logprobs": [self._scored(*one) for one in score.top.items()]}
            for score in scores
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._bytes(token)
        return {"token": _spelled(spelling), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(spelling)}
