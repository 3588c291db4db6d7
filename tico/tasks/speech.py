"""How Whisper reads a recording: a window at a time, each starting where the last whole segment ended."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.generation.engine.request import Request
from tico.generation.sampling import Sampler
from tico.generation.seq2seq.requests import give_source
from tico.generation.seq2seq.rules import only
from tico.generation.seq2seq.settings import Seq2Seq
from tico.generation.text import Detokenizer, StopStrings


@dataclass(frozen=True)
class Speech:
    """The tokens that tell the decoder what to do. A model for English alone has no languages and no tasks."""

    languages: dict[str, int]
    tasks: dict[str, int]
    language: str | None
    task: str | None
    """These two are what the model's generation config asks for, if anything."""
    no_timestamps: int
    """The timestamps follow it, one for each position of the encoder."""
    latest_start: int | None
    """The last of them that may begin a window's text."""


class Asked(NamedTuple):
    language: str | None
    task: str | None
    timestamps: bool


class Segment(NamedTuple):
    start: int
    end: int
    """In frames of the spectrogram."""
    tokens: list[int]


class Reading:
    """One recording on its way through the model. While it has not `ended`, run a `request` and `take` its answer."""

    def __init__(self, settings: Seq2Seq, speech: Speech, features: Tensor, window: int, asked: Asked) -> None:
        self.language = asked.language
        self.segments: list[Segment] = []
        self._settings, self._speech, self._features, self._window = settings, speech, features, window
        self._task, self._has_times = asked.task, asked.timestamps or features.shape[1] > window
        self._first_time, self._stride = speech.no_timestamps + 1, window // settings.longest_source
        self._sampler = Sampler(repetition_penalty=settings.rules.repetition_penalty)
        self._seek = 0

    @property
    def ended(self) -> bool:
        return self._seek >= self._features.shape[1]

    def request(self, tokenizer: Any) -> Request:
        """For the next window. Its answer begins with the instructions, which are forced."""
        part, settings = self._features[None, :, self._seek : self._seek + self._window], self._settings
        most = min(len(self._instructions()) + (settings.rules.most_tokens or math.inf), settings.longest_answer - 1)
        prompt, text = [0] * settings.longest_source, Detokenizer(tokenizer, [])
        request = Request(prompt, self._choose, text, StopStrings(()), settings.rules.ends, int(most), 2**31, None)
        return give_source(request, F.pad(part, (0, self._window - part.shape[2])), settings.rules.start)

    def take(self, answer: Sequence[int]) -> None:
        """Two timestamps in a row end a segment. What follows the last such pair is read again with the next window."""
        tokens = [token for token in answer[len(self._instructions()) :] if token not in self._settings.rules.ends]
        is_time = [token >= self._first_time for token in tokens]
        ends = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
        read = min(self._window, self._features.shape[1] - self._seek)
        if not ends:
            last = next((self._frame(token) for token in reversed(tokens) if token >= self._first_time), 0)
            self.segments.append(Segment(self._seek, self._seek + (last or read), tokens))
        elif is_time[-2:] == [False, True]:
            ends.append(len(tokens))
        else:
            read = self._frame(tokens[ends[-1] - 1]) or read
        for first, end in zip([0, *ends], ends):
            start, stop = (self._seek + self._frame(token) for token in (tokens[first], tokens[end - 1]))
            self.segments.append(Segment(start, stop, tokens[first:end]))
        self._seek += read

    def _frame(self, token: int) -> int:
        return max(token - self._first_time, 0) * self._stride

    def _instructions(self) -> list[Sequence[int]]:
        """The tokens that each of the first steps chooses from. That is how the first window finds the language."""
        speech, steps = self._speech, list[Sequence[int]]()
        if speech.languages:
            steps.append([speech.languages[self.language]] if self.language else list(speech.languages.values()))
        if self._task:
            steps.append([speech.tasks[self._task]])
        return steps if self._has_times else [*steps, [speech.no_timestamps]]

    def _choose(self, logits: Tensor, _: Sequence[int], answer: Sequence[int]) -> int:
        instructions, rules = self._instructions(), self._settings.rules
        if len(answer) < len(instructions):
            token = int(only(logits, instructions[len(answer)]).argmax())
            if not answer:
                self.language = next((code for code, own in self._speech.languages.items() if own == token), None)
            return token
        before, text = [rules.start, *answer[: len(instructions)]], answer[len(instructions) :]
        logits = self._sampler.penalized(rules.applied(logits, before, text, (), None), before, text)
        return int((self._timed(logits.float(), text) if self._has_times else logits).argmax())

    def _timed(self, logits: Tensor, text: Sequence[int]) -> Tensor:
        """Each segment lies between two timestamps, and time never runs backwards. `logits` is changed."""
        first, latest = self._first_time, self._speech.latest_start
        times = [token for token in text if token >= first]
        logits[self._speech.no_timestamps] = -math.inf
        if not text:
            logits[:first] = logits[len(logits) if latest is None else first + latest + 1 :] = -math.inf
        elif text[-1] < first:
            logits[first : times[-1] + 1] = -math.inf
        elif len(text) == 1 or text[-2] >= first:  # a segment has begun
            logits[first:] = -math.inf
        else:  # one has ended, so the next begins or the text ends
            logits[: min(self._settings.rules.ends)] = logits[first : times[-1]] = -math.inf
        if torch.logsumexp(logits[first:], 0) > logits[:first].max():
            logits[:first] = -math.inf
        return logits
