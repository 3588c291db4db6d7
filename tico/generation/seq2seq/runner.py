"""Running an encoder-decoder for the scheduler, in a few fixed shapes that are padded to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tico.errors import FileFormatError
from tico.generation.engine.runner import Row, Runner
from tico.generation.entries import ENCODE, STEP, entry_of
from tico.generation.seq2seq.settings import Seq2Seq, pages_for, seq2seq_of
from tico.generation.settings import GRAIN, PAGE_SIZE, cache_shape
from tico.ir import Entry, GraphError, Model
from tico.ir.dims import as_linear
from tico.rewrites import simplify
from tico.runtime.loaded import LoadedModel

_BATCHES_ON_A_CHIP, _BATCHES = (1, 8, 32), (1, 2, 4, 8, 16, 32)
_LENGTHS_ON_A_CHIP = (32, 128, *(512 << power for power in range(12)))
_LENGTHS = tuple(size << power for power in range(17) for size in (16, 24))
_WIDTHS_ON_A_CHIP, _WIDTHS = (GRAIN // PAGE_SIZE,), tuple(1 << power for power in range(16))
"""Columns of the decoder's page table, if it has a position bias."""


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    return [*(size for size in sizes if size < most), most]


def _holding(sizes: Sequence[int], count: int) -> int:
    return next(size for size in sizes if size >= count)


def _sized(entry: Entry, **shapes: tuple[int, int]) -> Entry:
    """With these shapes for some of its inputs, which settle those of the others."""
    pairs = (pair for x in entry.graph.inputs for pair in zip(x.shape, shapes.get(x.name, ())))
    try:
        graph = entry.graph.copy({linear[0].name: size for dim, size in pairs if (linear := as_linear(dim))})
    except (GraphError, KeyError) as error:
        raise FileFormatError(f"The file cannot take the shapes {shapes}: {error}.") from error
    simplify(graph)
    return entry_of(graph)


class Shapes:
    """The entry points of a model at the sizes that run."""

    def __init__(self, model: Model, sequences: int, is_chip: bool) -> None:
        self._model, self._entries = model, dict[tuple[int, ...], Entry]()
        self.settings: Seq2Seq = seq2seq_of(model)
        self.pages = cache_shape(model)[0] - 1
        longest = min(self.settings.longest_source, self.pages * PAGE_SIZE)
        lengths = _LENGTHS_ON_A_CHIP if is_chip else _LENGTHS
        self.lengths = _up_to(lengths if self.settings.source_vocabulary else (), longest)
        batches = _BATCHES_ON_A_CHIP if is_chip else _BATCHES
        self.batches = _up_to(batches, _holding(batches, min(sequences, batches[-1])))
        widths = _WIDTHS_ON_A_CHIP if is_chip else _WIDTHS
        self.widths = _up_to(widths if self.settings.position_bias else (), self._width(self.settings.longest_answer))

    def encode(self, length: int) -> Entry:
        entry = self._model.entries[ENCODE]
        if self.settings.source_vocabulary and (length,) not in self._entries:
            self._entries[length,] = _sized(entry, input_ids=(1, length), pages=(1, pages_for(length)))
        return self._entries.get((length,), entry)

    def step(self, rows: int, width: int) -> Entry:
        if (rows, width) not in self._entries:
            tables = {"pages": (rows, width), "source_pages": (rows, self._width(self.settings.longest_source))}
            self._entries[rows, width] = _sized(self._model.entries[STEP], **tables)
        return self._entries[rows, width]

    def entries(self) -> dict[str, Entry]:
        found = {f"encode {length}": self.encode(length) for length in self.lengths}
        for rows in self.batches:
            for width in self.widths:
                reach = f", up to {width * PAGE_SIZE} tokens" * (width < self.widths[-1])
                found[f"decode {rows}{reach}"] = self.step(rows, width)
        return found

    def _width(self, tokens: int) -> int:
        return min(self.pages, pages_for(-(-tokens // GRAIN) * GRAIN))


def with_usual_shapes(model: Model, sequences: int) -> Model:
    """For `check` and `inspect`: the longest source, and a step of so many sequences."""
    shapes = Shapes(model, sequences, is_chip=True)
    entries = {ENCODE: shapes.encode(shapes.lengths[-1]), STEP: shapes.step(sequences, shapes.widths[-1])}
    return replace(model, entries=entries)


class Seq2SeqRunner(Runner):
    """A Row has the source, and its `length`. Its first tokens only hold the place of the source's pages."""

    def __init__(self, loaded: LoadedModel, sequences: int) -> None:
        super().__init__(loaded)
        self._shapes = shapes = Shapes(loaded.model, sequences, loaded.capabilities.runs_programs)
        self.settings, self.pages = shapes.settings, shapes.pages
        self.page_size = self.grain = PAGE_SIZE
        self.most_tokens, self.most_rows = shapes.lengths[-1], shapes.batches[-1]
        loaded.most_shapes += len(shapes.lengths) + len(shapes.batches) * len(shapes.widths)

    def prefill(self, row: Row) -> tuple[Tensor, int]:
        if row.start:  # it was preempted, and reads its answer again
            return self.decode([row])[0], 1
        name = "input_ids" if self.settings.source_vocabulary else "input_features"
        given = {name: row.source, "last": row.length - 1, "pages": row.pages[: pages_for(row.length)]}
        entry = self._shapes.encode(_holding(self._shapes.lengths, row.length))
        return self._run(entry, [given])[0], pages_for(row.length) * PAGE_SIZE

    def decode(self, rows: Sequence[Row]) -> Tensor:
        given = list(map(_for_a_step, rows))
        width = _holding(self._shapes.widths, max(len(one["pages"]) for one in given))
        return self._run(self._shapes.step(_holding(self._shapes.batches, len(rows)), width), given)[: len(rows)]

    def entries(self) -> dict[str, Entry]:
        return self._shapes.entries()

    def _run(self, entry: Entry, rows: Sequence[Mapping[str, Any]]) -> Tensor:
        """What the rows leave unfilled is 0, so padding is written to page 0."""
        inputs = []
        for x in entry.graph.inputs:
            if x.dtype.is_float:
                inputs.append(rows[0][x.name].to(x.dtype.to_torch()))
                continue
            numbers = np.zeros(x.static_shape, np.int64)
            for place, row in enumerate(rows):
                numbers[(place, slice(len(row[x.name]))) if x.rank == 2 else place] = row[x.name]
            inputs.append(torch.from_numpy(numbers))
        return self.loaded.run(entry, inputs)[0]


def _for_a_step(row: Row) -> dict[str, Any]:
    first = pages_for(row.length)
    return {
        "input_ids": row.tokens[:1],
        "position": row.start - first * PAGE_SIZE,
        "pages": row.pages[first : row.start // PAGE_SIZE + 1],
        "source_last": row.length - 1,
        "source_pages": row.pages[:first],
    }
