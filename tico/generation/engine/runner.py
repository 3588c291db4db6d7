"""Running tokens through a loaded model, in a few fixed shapes that are padded to."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tico.generation.entries import STEP, fixed, for_decoding
from tico.generation.settings import GRAIN, PAGE_SIZE, SEQ2SEQ, cache_shape
from tico.generation.tokens import decode, prefill
from tico.ir import Entry
from tico.runtime.loaded import LoadedModel
from tico.runtime.session import Session

_CHUNKS_ON_A_CHIP, _BATCHES_ON_A_CHIP = (32, 128, 512, 2048), (1, 8, 32)
"""A chip computes 32 rows as quickly as one, and each shape costs it compiled kernels and a trace."""
_CHUNKS, _BATCHES = (16, 32, 48, 64, 96, 128, 192, 256, 512), (1, 2, 4, 8, 12, 16, 24, 32)


class Row(NamedTuple):
    """A sequence's part of a step."""

    tokens: Sequence[int]
    """Those that are still to be computed."""
    start: int
    pages: Sequence[int]
    length: int = 0
    """The prompt's, which chooses the rotary frequencies of some models."""
    source: Any = None
    """What the encoder takes, if the model has one."""


class Runner(ABC):
    pages: int
    """How many there are for sequences."""
    page_size: int
    grain: int
    """Prefill starts at multiples of this."""
    most_tokens: int
    most_rows: int
    """These two are the limits of one call of `prefill` and of `decode`."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded

    @abstractmethod
    def prefill(self, row: Row) -> tuple[Tensor, int]:
        """Compute one chunk of the tokens. Returns the logits that follow it, and its length."""

    def prefill_all(self, row: Row) -> Tensor:
        """The logits that follow the last of the tokens."""
        while row.tokens:
            logits, count = self.prefill(row)
            row = row._replace(tokens=row.tokens[count:], start=row.start + count)
        return logits

    @abstractmethod
    def decode(self, rows: Sequence[Row]) -> Tensor:
        """Compute one token of each. Returns a row of logits for each."""

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """All that it may run."""


class OneSequenceRunner(Runner):
    """For a file without `step`. Its cache is one page, so requests take turns."""

    def __init__(self, loaded: LoadedModel) -> None:
        super().__init__(loaded)
        self.pages = self.most_rows = 1
        self.page_size = self.grain = self.most_tokens = cache_shape(loaded.model)[1]

    def prefill(self, row: Row) -> tuple[Tensor, int]:
        return prefill(Session(self.loaded), row.tokens), len(row.tokens)

    def decode(self, rows: Sequence[Row]) -> Tensor:
        (row,) = rows
        return decode(Session(self.loaded), row.tokens[0], row.start)[None]

    def entries(self) -> dict[str, Entry]:
        return self.loaded.model.entries


class PagedRunner(Runner):
    """Page 0 belongs to no sequence. It fills up the page tables, so padding is written there."""

    def __init__(self, loaded: LoadedModel, longest: int, sequences: int) -> None:
        super().__init__(loaded)
        pages, self.page_size = cache_shape(loaded.model)
        self.pages = pages - 1
        self._width = min(self.pages, math.ceil(math.ceil(longest / GRAIN) * GRAIN / self.page_size))
        self._room = self._width * self.page_size
        is_chip = loaded.capabilities.runs_programs
        chunks, batches = (_CHUNKS_ON_A_CHIP, _BATCHES_ON_A_CHIP) if is_chip else (_CHUNKS, _BATCHES)
        self.grain = max(math.gcd(self._room, GRAIN if is_chip else PAGE_SIZE), self.page_size)
        usable = (size for size in chunks if size <= self._room and not (is_chip and size % self.page_size))
        self._chunks = sorted({self.grain, *usable})
        self._batches = [size for size in batches if size < sequences] + [
            size for size in batches if size >= sequences
        ][:1]
        self.most_tokens, self.most_rows = self._chunks[-1], self._batches[-1]
        self._spare = self.grain if is_chip else chunks[0]
        """So much padding is cheaper than another pass over the weights."""
        loaded.most_shapes += len(self._chunks) + len(self._batches)
        self._entries: dict[tuple[int, int], Entry] = {}

    def prefill(self, row: Row) -> tuple[Tensor, int]:
        size = self._chunk_for(len(row.tokens), self._room - row.start)
        part = row._replace(tokens=row.tokens[:size])
        return self._run([part], 1, size)[0], len(part.tokens)

    def decode(self, rows: Sequence[Row]) -> Tensor:
        return self._run(rows, next(size for size in self._batches if size >= len(rows)), 1)[: len(rows)]

    def entries(self) -> dict[str, Entry]:
        prefills = {f"prefill {size}": self._entry(1, size) for size in self._chunks}
        return prefills | {f"decode {size}": self._entry(size, 1) for size in self._batches}

    def _chunk_for(self, count: int, room: int) -> int:
        """The smallest that holds the tokens, unless too much of it would be padding. Else the largest they fill."""
        sizes = [size for size in self._chunks if size <= room]
        holding = [size for size in sizes if count <= size <= count + max(self._spare, count // 8)]
        return holding[0] if holding else max(size for size in sizes if size <= count)

    def _entry(self, sequences: int, tokens: int) -> Entry:
        if (sequences, tokens) not in self._entries:
            step, width = self.loaded.model.entries[STEP], self._width
            made = for_decoding(step, sequences, width) if tokens == 1 else fixed(step, sequences, tokens, width)
            self._entries[sequences, tokens] = made
        return self._entries[sequences, tokens]

    def _run(self, rows: Sequence[Row], sequences: int, tokens: int) -> Tensor:
        entry = self._entry(sequences, tokens)
        given = {x.name: np.zeros(x.static_shape, np.int64) for x in entry.graph.inputs}
        for place, row in enumerate(rows):
            given["input_ids"][place, : len(row.tokens)] = row.tokens
            given["pages"][place, : len(row.pages)] = row.pages
            for name, number in (("position", row.start), ("last", len(row.tokens) - 1), ("length", row.length)):
                if name in given:
                    given[name][place] = number
        return self.loaded.run(entry, list(map(torch.from_numpy, given.values())))[0]


def runner_for(loaded: LoadedModel, longest: int, sequences: int) -> Runner:
    if SEQ2SEQ in loaded.model.settings:
        from tico.generation.seq2seq.runner import Seq2SeqRunner  # it derives from Runner

        return Seq2SeqRunner(loaded, sequences)
    return PagedRunner(loaded, longest, sequences) if STEP in loaded.model.entries else OneSequenceRunner(loaded)
