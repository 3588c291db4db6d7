"""Feeding an encoder-decoder a given answer, to compare its logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tico.generation.engine.runner import Row
from tico.generation.entries import ENCODE
from tico.generation.probing import InFloat32, ordinary_tokens
from tico.generation.seq2seq.runner import Seq2SeqRunner
from tico.generation.seq2seq.settings import pages_for, seq2seq_of
from tico.generation.settings import PAGE_SIZE
from tico.generation.text import tokenizer_of
from tico.ir import Model
from tico.runtime.loaded import LoadedModel

_SOURCE_TOKENS = 41
"""More than a page, and no bucket's length."""


def usual_trial(model: Model, steps: int, text: str = "") -> tuple[Tensor, list[int]]:
    """An input for the encoder, and the tokens that the decoder reads: those of `text`, or else of the same prose."""
    settings, tokenizer = seq2seq_of(model), tokenizer_of(model)
    tokens = tokenizer.encode(text).ids if text else ordinary_tokens(tokenizer, steps).tolist()
    answer = [settings.rules.start, *tokens][: min(steps, settings.longest_answer)]
    if settings.source_vocabulary:
        return ordinary_tokens(tokenizer, min(_SOURCE_TOKENS, settings.longest_source))[None], answer
    _, bands, frames = model.entries[ENCODE].graph.inputs[0].static_shape
    waves = torch.linspace(1, 0, bands)[:, None] * (torch.arange(bands)[:, None] / 3 + torch.arange(frames) / 9).sin()
    return waves[None] / 2, answer


def logits_of_file(loaded: LoadedModel, source: Tensor, answer: Sequence[int]) -> Tensor:
    """A row for each token of `answer`. The pages are out of order."""
    runner, is_sound = Seq2SeqRunner(loaded, 1), source.is_floating_point()
    length = runner.settings.longest_source if is_sound else source.shape[1]
    first = pages_for(length) * PAGE_SIZE
    row = Row((), 0, range(pages_for(first + len(answer)), 0, -1), length, source if is_sound else source[0].tolist())
    runner.prefill(row)
    return torch.cat([runner.decode([row._replace(tokens=[one], start=at)]) for at, one in enumerate(answer, first)])


def logits_of_module(module: Any, source: Tensor, answer: Sequence[int]) -> tuple[Tensor, float]:
    """With how far rounding moves them, for a model in half floats."""
    given = {module.main_input_name: source.to(module.dtype) if source.is_floating_point() else source}

    def forward() -> Tensor:
        with torch.no_grad():
            return module(**given, decoder_input_ids=torch.tensor([answer]), use_cache=False).logits[0]

    expected = forward()
    if module.dtype.itemsize >= 4:
        return expected, 0.0
    with InFloat32():
        return expected, 2 * float((forward() - expected).abs().mean())
