"""`tt-export MODEL --task generate`: loading a language model, and holding its file to PyTorch."""

import inspect
import math
import os
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from typing import Any

import torch

from tico.circle import write_model
from tico.comparison.compare import TOLERANCES, Tolerance, compare, given_bounds
from tico.comparison.trial import tolerance_name
from tico.devices.cpu.runner import CpuBackend
from tico.devices.registry import DEVICES
from tico.errors import InputError
from tico.export.snapshots import borrowing
from tico.generation.capture.limits import switches
from tico.generation.engine.runner import Row, runner_for
from tico.generation.export import convert_for_generation
from tico.generation.probing import InFloat32, ordinary_tokens
from tico.generation.settings import SEQ2SEQ, settings_of
from tico.generation.text import tokenizer_of
from tico.generation.tokens import decode, prefill
from tico.jobs.exporting.export import Mismatch
from tico.jobs.exporting.seq2seq import check_seq2seq
from tico.loading.adapters import tokenizer_home
from tico.loading.hub import cannot_load
from tico.loading.subject import Subject
from tico.runtime.choice import choose_device, require_numbers
from tico.runtime.circle_model import CircleModel, is_tflite, open_model
from tico.runtime.loaded import LoadedModel
from tico.runtime.session import Session
from tico.support.files import staged
from tico.support.terminal import doing
from tico.verification.kernels import add_kernels, checking_calls
from tico.verification.report import Report

_PROMPT_TOKENS, _DECODED_TOKENS = 70, 3
"""More than one block of prefill."""
_LONG_TOKENS = 1024
"""The default cache is filled to its end, for a switch that the configuration does not name."""
_LARGE_FILE = 1 << 30
"""The weights of a larger one are not kept in memory beside PyTorch's."""


def _load_tokenizer(name: str) -> Any:
    if not name.startswith("hf:") and not os.path.isdir(name):
        raise InputError(
            "--task generate takes hf:ORG/NAME or a Hugging Face folder. In Python, use tico.convert_for_generation()."
        )
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            tokenizer_home(name.removeprefix("hf:")), trust_remote_code=False
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder that has none
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise cannot_load(f"the tokenizer of {name}", error, "Save one beside the model.") from error
    return tokenizer


def _long_text(module: Any, cache_size: int) -> int:
    """It crosses each window or switch that the file's cache allows."""
    beyond = [length + _PROMPT_TOKENS for length in switches(module.config.get_text_config()) if length < cache_size]
    return min(max([_LONG_TOKENS, *beyond]), cache_size)


def _through_signatures(loaded: LoadedModel, ids: list[int], prompt: int) -> list[torch.Tensor]:
    session = Session(loaded)
    return [prefill(session, ids[:prompt]), *(decode(session, ids[place], place) for place in range(prompt, len(ids)))]


def _through_pages(loaded: LoadedModel, ids: list[int], prompt: int) -> list[torch.Tensor]:
    """As an Engine runs it, with the pages out of order. One forward pass has one length for its rotary frequencies."""
    runner = runner_for(loaded, len(ids), 1)
    pages = range(math.ceil(len(ids) / runner.page_size), 0, -1)
    first = runner.prefill_all(Row(ids[:prompt], 0, pages, len(ids)))
    return [first, *(runner.decode([Row([ids[at]], at, pages, len(ids))])[0] for at in range(prompt, len(ids)))]


def _last_logits(module: Any, ids: torch.Tensor, rows: int) -> tuple[torch.Tensor, float]:
    """With how far rounding moves them, for a model in half floats."""
    kept = {"logits_to_keep": rows} if "logits_to_keep" in inspect.signature(module.forward).parameters else {}

    def forward() -> torch.Tensor:
        with torch.no_grad():
            return module(input_ids=ids[None], use_cache=False, **kept).logits[0, -rows:]

    expected = forward()
    if module.dtype.itemsize >= 4:
        return expected, 0.0
    with InFloat32():
        return expected, 2 * float((forward() - expected).abs().mean())


def check_generation(
    module: Any, path: str, tolerance: Tolerance, layers: bool = False, device: str = "cpu", **options: Any
) -> Report:
    """Compare the file, step by step, with plain forward passes of the model. On cpu its builtins run.

    With `layers`, each call that real kernels make is compared with the emulator.
    """
    if not hasattr(module, "can_generate"):
        raise InputError("A file for generation is compared with its Hugging Face model.")
    require_numbers(device := choose_device(device), "compare")
    model = open_model(path, fold=not DEVICES[device].is_reference)
    if layers and not DEVICES[device].runs_kernels:
        raise InputError("For a file for generation, --layers compares kernels: use --device simulator or ttnn.")
    if SEQ2SEQ in model.settings:
        return check_seq2seq(module, model, tolerance, layers, device, **options)
    settings, outputs = settings_of(model), []
    short = min(_PROMPT_TOKENS + _DECODED_TOKENS, settings.room_of_signatures)
    trials = [("", short, _through_signatures)]
    if DEVICES[device].is_reference:
        long = _long_text(module, settings.cache_size)
        trials.append((f", at {long} tokens", long, _through_pages))
    with LoadedModel(model, device, **options) as loaded, checking_calls(loaded, layers) as checks:
        if isinstance(loaded.backend, CpuBackend) and os.path.getsize(path) > _LARGE_FILE:
            loaded.backend.stream_weights()
        precisions = loaded.precisions
        tolerance = Tolerance(**given_bounds(TOLERANCES[tolerance_name(model, precisions)]) | given_bounds(tolerance))
        for suffix, count, run in trials:
            ids, prompt = ordinary_tokens(tokenizer_of(model), count), max(1, count - _DECODED_TOKENS)
            doing("Running PyTorch")
            expected, noise = _last_logits(module, ids, count - prompt + 1)
            doing(f"Running the file on {device}")
            first, *later = run(loaded, ids.tolist(), prompt)
            pairs = {"prefill": (first, expected[0]), "decode": (torch.stack(later), expected[1:])}
            outputs += [compare(name + suffix, *pair, tolerance, noise) for name, pair in pairs.items()]
    report = Report(loaded.device, outputs, "", " and ".join(precisions), tolerance)
    add_kernels(report, checks)
    return report


def exported_for_generation(
    name: str, subject: Subject, cache_size: int | None, disable: Collection[str] = (), trace_passes: bool = False
) -> CircleModel:
    tokenizer = _load_tokenizer(name)
    doing("Exporting")
    with redirect_stdout(sys.stderr), borrowing():
        return convert_for_generation(subject.module, tokenizer, cache_size, disable=disable, trace_passes=trace_passes)


def save_for_generation(
    model: CircleModel, subject: Subject, output: str, verify: bool, tolerance: Tolerance
) -> Report | None:
    """Write the file, and with `verify` compare it with PyTorch. On a Mismatch, any earlier file stays."""
    with staged(output) as draft:
        doing(f"Writing {output}")
        with open(draft, "wb") as file:
            write_model(open_model(model), file, tflite=is_tflite(output))
        report = check_generation(subject.module, os.fspath(draft), tolerance) if verify else None
        if report is not None and not report.passed:
            raise Mismatch(report)
    return report
