"""Loading a generation file with a cache of a chosen size, and preparing its Programs."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from tico.devices.cpu.weights import memory_bytes
from tico.devices.registry import DEVICES
from tico.devices.ttnn.execution.tracing import Untraceable
from tico.errors import InputError
from tico.generation.engine.request import Requests
from tico.generation.engine.runner import Runner, runner_for
from tico.generation.entries import STEP, for_decoding, with_pages
from tico.generation.seq2seq.requests import Seq2SeqRequests
from tico.generation.seq2seq.runner import with_usual_shapes
from tico.generation.settings import GRAIN, PAGE_SIZE, SEQ2SEQ, TOPIC, Settings, cache_shape, settings_of
from tico.generation.text import tokenizer_of
from tico.ir import Model
from tico.program.target import target_of
from tico.runtime.choice import choose_device
from tico.runtime.loaded import LoadedModel
from tico.support.terminal import doing

_USUAL_SEQUENCES, _USUAL_CACHE_TOKENS = 32, 1 << 16
_FROM_THE_FILE = "the file's cache holds {}. Shorten the prompt, or export again with a larger --cache-size."
_FROM_THE_ENGINE = "the cache holds {}. Shorten the prompt, or give a larger cache_tokens (--cache-tokens)."
_FROM_THE_MODEL = "the model takes {} at most. Shorten the prompt."


def requests_for(model: Model, cache_tokens: int | None = None) -> Requests:
    """`cache_tokens` is for a cache that is not the file's own."""
    settings = settings_of(model)
    if SEQ2SEQ in model.settings:
        return Seq2SeqRequests(model, settings, cache_tokens)
    room, limit = (cache_tokens, _FROM_THE_ENGINE) if cache_tokens else (settings.cache_size, _FROM_THE_FILE)
    if settings.longest and settings.longest <= room:
        room, limit = settings.longest, _FROM_THE_MODEL
    vocabulary = model.entries["decode"].graph.outputs[0].static_shape[1]
    return Requests(settings, tokenizer_of(model), vocabulary, room, limit.format(room))


def cache_tokens_for(model: Model, settings: Settings, sequences: int, asked: int | None) -> int | None:
    """None for a file whose cache has a fixed size."""
    for name, count in (("max_sequences", sequences), ("cache_tokens", 1 if asked is None else asked)):
        if type(count) is not int or count < 1:
            raise InputError(f"{name} is {count!r}. Give a whole number, 1 or more.")
    if STEP not in model.entries:
        return None
    return asked or min(sequences * settings.cache_size, max(_USUAL_CACHE_TOKENS, settings.cache_size))


def open_runner(
    model: Model,
    device: str,
    sequences: int,
    cache_tokens: int | None,
    longest: int,
    page_size: int = PAGE_SIZE,
    **options: Any,
) -> Runner:
    """`options` are those of `tico.load`. Unless they say, a card is traced if it can be."""
    device = choose_device(device)
    capabilities = DEVICES[device]
    if cache_tokens is not None:
        pages = math.ceil(math.ceil(cache_tokens / GRAIN) * GRAIN / page_size)
        model = with_pages(model, 1 + pages, page_size)
        _require_room(model, cache_tokens, device, options)
    if options.get("trace") is None and capabilities.is_card:
        with suppress(Untraceable):
            return _opened(model, device, longest, sequences, options | {"trace": True})
    return _opened(model, device, longest, sequences, options | {"trace": bool(options.get("trace"))})


def _opened(model: Model, device: str, longest: int, sequences: int, options: dict[str, Any]) -> Runner:
    capabilities = DEVICES[device]
    loaded = LoadedModel(model, device, **options)
    try:
        runner = runner_for(loaded, longest, sequences)
        if capabilities.runs_programs:
            _prepare(runner, is_run=options["trace"] or capabilities.is_card or not capabilities.gives_numbers)
    except BaseException:
        loaded.close()
        raise
    return runner


def with_batched_decoding(model: Model) -> Model:
    """For `check` and `inspect`, whose usual sizes would make of `step` a shape that nothing runs."""
    if SEQ2SEQ in model.settings:
        return with_usual_shapes(model, _USUAL_SEQUENCES)
    if TOPIC not in model.settings or STEP not in model.entries:
        return model
    settings_of(model)
    decoding = for_decoding(model.entries[STEP], _USUAL_SEQUENCES, cache_shape(model)[0] - 1)
    return replace(model, entries=model.entries | {STEP: decoding})


def _require_room(model: Model, tokens: int, device: str, options: dict[str, Any]) -> None:
    """A cache that could never fit is refused before anything is allocated."""
    if DEVICES[device].runs_programs:
        arch = "blackhole" if DEVICES[device].is_card else options.get("arch")  # a card tells its own only once open
        room = target_of(arch).dram_bytes * math.prod(options.get("mesh") or ())
        needed = sum(math.prod(data.shape) for data in model.state.values())  # at a byte for each number
    else:
        room, needed = memory_bytes(), sum(data.nbytes for data in model.state.values())
    if needed > room > 0:
        raise InputError(
            f"A cache of {tokens:,} tokens takes at least {needed / 1e9:,.1f} GB, and {device} has {room / 1e9:,.1f}. "
            "Give a smaller cache_tokens (--cache-tokens)."
        )


def _prepare(runner: Runner, is_run: bool) -> None:
    """Lower every Program. A first run compiles its kernels, and a second captures its trace. Both use page 0 alone."""
    loaded, entries = runner.loaded, runner.entries()
    for name, entry in entries.items():
        doing(f"Preparing {name}")
        loaded.prepare(entry)
    for _ in range(is_run + loaded.options.trace):
        run_each_once(runner)


def run_each_once(runner: Runner) -> None:
    for name, entry in runner.entries().items():
        doing(f"Running {name}")
        zeros = [torch.zeros(x.static_shape, dtype=x.dtype.to_torch(), device="cpu") for x in entry.graph.inputs]
        runner.loaded.run(entry, zeros)
