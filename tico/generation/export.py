"""`tico.convert_for_generation`."""

import inspect
import math
import warnings
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.export import Dim

from tico.errors import InputError, TicoWarning
from tico.export.adapters import merged_base
from tico.export.capture.decompose import decomposed
from tico.export.capture.torch_export import capture, require_values
from tico.export.convert import to_model
from tico.generation.capture.attention import refusal
from tico.generation.capture.limits import cache_size_for
from tico.generation.capture.steps import Step
from tico.generation.entries import STEP, entry_of, fixed, for_decoding, with_pages
from tico.generation.probing import InFloat32, ordinary_tokens
from tico.generation.seq2seq.export import for_text
from tico.generation.seq2seq.marian import portable
from tico.generation.settings import GRAIN, PAGE_SIZE, TOKENIZER, TOPIC, Settings
from tico.ir import Builder, DType, Entry, Graph, Model, Value
from tico.ir.data import Blob, BytesData
from tico.ir.graph import replace_uses
from tico.rewrites import simplify
from tico.runtime.circle_model import CircleModel
from tico.support.arguments import as_tuple
from tico.support.gc_tuning import few_collections
from tico.support.memory import remembered, restored
from tico.support.turns import one_at_a_time

_PREFILL_TOKENS = 64
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


@one_at_a_time
def convert_for_generation(
    model: Any,
    tokenizer: Any,
    cache_size: int | None = None,
    *,
    disable: Collection[str] = (),
    trace_passes: bool = False,
) -> CircleModel:
    """Export a language model of transformers, with its tokenizer, for `tico.generate` and `tico.Engine`.

    The model is causal, or an encoder-decoder such as T5.

    Args:
        cache_size: The tokens that the cache holds after `tico.load`: 1024, or the model's limit if lower. An Engine
            chooses its own. An encoder-decoder gets so many for the prompt, and again for the answer.
        disable, trace_passes: As in `tico.convert`.
    """
    model, tokenizer = merged_base(model), portable(tokenizer)
    _require_language_model(model)
    require_values(model)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"{type(tokenizer).__name__} cannot travel in a file. Pass a tokenizer of transformers that has a "
            "tokenizer.json, as AutoTokenizer.from_pretrained() gives for most models."
        )
    if model.config.is_encoder_decoder:
        made, size = for_text(model, tokenizer.backend_tokenizer, cache_size, disable, trace_passes)
        made.settings[TOPIC] = asdict(_settings(model, tokenizer, size))
        return CircleModel(made)
    _warn_of_other_media(model)
    with restored(remembered(model)):
        step = Step(model)
        size = cache_size_for(step.longest, cache_size)
        _require_same_logits(step, ordinary_tokens(tokenizer.backend_tokenizer, 6).view(2, 3)[:, :size])
    made = traced(step, size, disable, trace_passes)
    settings = replace(_settings(model, tokenizer, size), longest=step.longest, switch=step.switch)
    made.entries = {**_signatures(made.entries[STEP], settings), **made.entries}
    text = tokenizer.backend_tokenizer.to_str().encode()
    made.assets[TOKENIZER] = BytesData(Blob(memoryview(text)), (len(text),), DType.UINT8)
    made.settings[TOPIC] = asdict(settings)
    return CircleModel(made)


@few_collections()
def traced(step: Step, cache_size: int, disable: Collection[str] = (), trace_passes: bool = False) -> Model:
    """A Model with the one entry point `step`. torch traces the caches as arguments, which is quicker than as state."""
    caches, zeros = step.empty_caches(2), torch.zeros(2, dtype=torch.int64)
    examples = zeros.new_zeros(2, 3), zeros, zeros, zeros.new_zeros(2, 5), zeros, list(caches.values())
    rows, table = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program, names = capture(step, examples, None, (table, rows, rows, table, rows, [None] * len(caches)))
    made = to_model(decomposed(program, just_captured=True), None, disable, trace_passes, names)
    if made.state:
        raise refusal(step.model, f"it keeps {min(made.state)} from call to call, which sequences would share")

    graph = made.main.graph
    inputs, (logits, *written) = graph.inputs[: 5 if step.switch else 4], graph.outputs
    state = dict(zip(caches, zip(graph.inputs[5:], written)))
    for name, (before, _) in state.items():
        before.name = name
    entry = entry_of(Graph(inputs, graph.nodes, [logits], state))
    graph.end.remove()
    entry.conditions = made.main.conditions
    made.entries = {STEP: entry}
    # The first page belongs to no sequence. Padding is written there.
    return with_pages(made, 1 + math.ceil(cache_size / GRAIN) * GRAIN // PAGE_SIZE, PAGE_SIZE)


def _signatures(entry: Entry, settings: Settings) -> dict[str, Entry]:
    """`prefill` and `decode`, for one sequence that has all the pages in order."""
    size, switch = settings.room_of_signatures, settings.switch
    width = math.ceil(size / PAGE_SIZE)
    constants = {"pages": [range(1, width + 1)], "length": [0]}
    signatures = {
        "prefill": fixed(entry, 1, min(size, _PREFILL_TOKENS), width, **constants),
        "decode": for_decoding(entry, 1, width, **constants),
    }
    if switch and switch.length < width * PAGE_SIZE:
        for signature in signatures.values():
            _end_at(signature.graph, switch.length)
    return signatures


def _end_at(graph: Graph, size: int) -> None:
    """Make a position from `size` on an error, although its page has room."""
    g, (ids, position, *_) = Builder(), graph.inputs
    graph.inputs[1] = given = Value(*position.type, name=position.name)
    replace_uses(position, g.gather(g.iota(size + 1 - ids.static_shape[1], position.dtype), given, 0))
    graph.nodes = [*g.nodes, *graph.nodes]
    simplify(graph)


def require_causal(model: Any) -> None:
    _require_language_model(model)
    if model.config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} is an encoder-decoder. Export it, and use `tt-export check`.")


def _require_language_model(model: Any) -> None:
    if isinstance(model, type) or not hasattr(model, "can_generate"):
        raise InputError(f"Expected a model of transformers, got {type(model).__name__}. Use AutoModelForCausalLM.")
    if model.config.model_type == "whisper":
        raise refusal(model, "it takes sound, which is for --task transcribe")
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise refusal(model, "it is not a causal language model, nor an encoder-decoder of text")
    if model.training:
        raise InputError(f"{type(model).__name__} is in training mode. Call .eval() first.")
    if others := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise refusal(model, f"its {min(others)} layers need more than a key-value cache")


def _warn_of_other_media(model: Any) -> None:
    takes = inspect.signature(model.forward).parameters
    if media := [name for name in takes if name.startswith(("pixel_values", "input_features", "input_values"))]:
        message = f"{type(model).__name__} also takes {media[0]}, and its file for generation is text only"
        warnings.warn(f"{message}: it holds the language model, and sees no image or sound.", TicoWarning, stacklevel=4)


def _require_same_logits(step: Step, ids: torch.Tensor) -> None:
    """Decode two sequences side by side. A model that passes anything but keys and values between tokens fails."""
    pages, zeros, actual = torch.tensor([[1], [0]]), ids.new_zeros(2), []
    with torch.no_grad(), InFloat32():
        caches = [cache.float() if cache.itemsize < 4 else cache for cache in step.empty_caches(2).values()]
        for place, tokens in enumerate(ids.split(1, 1)):
            logits, caches = step(tokens, zeros + place, zeros, pages, zeros, caches)
            actual.append(logits)
        expected = step.model(input_ids=ids, use_cache=False).logits
    if not (torch.stack(actual, 1) - expected).norm() <= 1e-3 * expected.norm():
        raise refusal(step.model, "with a plain key-value cache, its logits are not those of its own forward pass")


def _settings(model: Any, tokenizer: Any, cache_size: int) -> Settings:
    ends = getattr(model.generation_config, "eos_token_id", None)
    ends = tokenizer.eos_token_id if ends is None else ends
    template = tokenizer.chat_template
    return Settings(
        cache_size=cache_size,
        stop_tokens=[] if ends is None else list(as_tuple(ends)),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )
