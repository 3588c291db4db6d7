"""From an encoder-decoder of transformers to a Model with the entry points `encode` and `step`."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from tico.errors import TicoError
from tico.export.capture.decompose import decomposed
from tico.export.capture.torch_export import capture
from tico.export.convert import to_model
from tico.export.snapshots import Snapshots
from tico.generation.capture.attention import refusal
from tico.generation.capture.limits import cache_size_for
from tico.generation.entries import ENCODE, STEP, entry_of, with_pages
from tico.generation.probing import InFloat32, ordinary_tokens
from tico.generation.seq2seq.capture import Decoder, EncodeSound, EncodeText, Step
from tico.generation.seq2seq.rules import Rules, rules_of
from tico.generation.seq2seq.settings import Seq2Seq, pages_for
from tico.generation.settings import GRAIN, PAGE_SIZE, SEQ2SEQ, TOKENIZER
from tico.ir import DType, Entry, Graph, Model
from tico.ir.data import Blob, BytesData
from tico.support.gc_tuning import few_collections
from tico.support.memory import remembered, restored
from tico.support.user_code import cause_of

_ROWS, _COLUMNS, _TABLE = {0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
_TRIAL_TOKENS = 7


def for_text(
    model: Any, tokenizer: Any, cache_size: int | None, disable: Collection[str], trace_passes: bool
) -> tuple[Model, int]:
    """With the size of its cache, which holds a prompt and its answer. `tokenizer` is one of the package tokenizers."""
    limit = getattr(model.config, "max_position_embeddings", None)
    size = 2 * cache_size_for(limit, None) if cache_size is None else cache_size_for(None, cache_size)
    longest = cache_size_for(limit, None) if cache_size is None else min(limit or size, size)
    source = ordinary_tokens(tokenizer, min(_TRIAL_TOKENS, limit or _TRIAL_TOKENS))[None]
    return _exported(model, tokenizer, source, longest, size + PAGE_SIZE, disable, trace_passes), size


def for_sound(
    model: Any, tokenizer: Any, features: Tensor, longest: int, disable: Collection[str], trace_passes: bool
) -> Model:
    """`features` is the encoder's input, of the only shape that it takes. `longest` counts the decoder's positions."""
    return _exported(model, tokenizer, features, longest, None, disable, trace_passes)


@few_collections()
def _exported(
    model: Any,
    tokenizer: Any,
    source: Tensor,
    longest: int,
    room: int | None,
    disable: Collection[str],
    trace_passes: bool,
) -> Model:
    is_sound = source.is_floating_point()
    with restored(remembered(model)):
        rules = rules_of(model, model.get_output_embeddings().weight.shape[0])
        answer = torch.cat([torch.tensor([rules.start]), ordinary_tokens(tokenizer, 2)])[:longest]
        try:
            decoder = Decoder(model, source, longest, int(answer[-1]))
            _require_same_logits(decoder, source, answer)
        except TicoError:
            raise
        except Exception as error:
            raise refusal(model, f"its decoder does not run one token at a time ({cause_of(error)})") from error

    zeros, snapshots = torch.zeros(2, dtype=torch.int64), Snapshots()
    encoding: Any = EncodeText(decoder), (source, zeros[:1], zeros.new_zeros(1, 3)), (_COLUMNS, None, _COLUMNS)
    if is_sound:
        encoding = EncodeSound(decoder), (source, zeros.new_zeros(1, pages_for(decoder.source_length))), (None, None)
    examples = zeros.new_zeros(2, 1), zeros, zeros.new_zeros(2, 3), zeros, zeros.new_zeros(2, 5)
    parts = {ENCODE: encoding, STEP: (Step(decoder), examples, (_ROWS, _ROWS, _TABLE, _ROWS, _TABLE))}
    made = Model({})
    for name, (module, inputs, dims) in parts.items():
        made.entries[name] = _traced(decoder, module, inputs, dims, snapshots, disable, trace_passes)

    made.settings[SEQ2SEQ] = asdict(_settings(decoder, is_sound, longest, rules))
    text = tokenizer.to_str().encode()
    made.assets[TOKENIZER] = BytesData(Blob(memoryview(text)), (len(text),), DType.UINT8)
    room = room or pages_for(decoder.source_length) * PAGE_SIZE + longest
    return with_pages(made, 1 + -(-room // GRAIN) * GRAIN // PAGE_SIZE, PAGE_SIZE)


def _settings(decoder: Decoder, is_sound: bool, longest: int, rules: Rules) -> Seq2Seq:
    vocabulary = 0 if is_sound else decoder.model.get_encoder().get_input_embeddings().weight.shape[0]
    longest_source = decoder.source_length if is_sound else longest
    return Seq2Seq(longest_source, longest, vocabulary, decoder.biases is not None, rules)


def _traced(
    decoder: Decoder,
    module: nn.Module,
    examples: Sequence[Tensor],
    dims: Sequence[Any],
    snapshots: Snapshots,
    disable: Collection[str],
    trace_passes: bool,
) -> Entry:
    """torch traces the caches as arguments, and they then become the state."""
    caches = decoder.empty_caches(2)
    program, names = capture(module, (*examples, list(caches.values())), None, (*dims, [None] * len(caches)))
    made = to_model(decomposed(program, just_captured=True), None, disable, trace_passes, names, snapshots)
    if made.state:
        raise refusal(decoder.model, f"it keeps {min(made.state)} from call to call, which sequences would share")
    graph = made.main.graph
    result, *written = graph.outputs
    state = dict(zip(caches, zip(graph.inputs[len(examples) :], written)))
    for name, (before, _) in state.items():
        before.name = name
    entry = entry_of(Graph(graph.inputs[: len(examples)], graph.nodes, [result], state))
    graph.end.remove()
    entry.conditions = made.main.conditions
    return entry


def _require_same_logits(decoder: Decoder, source: Tensor, answer: Tensor) -> None:
    """Decode two sequences side by side, one a token behind. A text is padded, as in a bucket."""
    model, length, actual = decoder.model, decoder.source_length, []
    table = torch.arange(pages_for(length + 2))[None] + 2
    with torch.no_grad(), InFloat32():
        caches = [x.float() if x.itemsize < 4 else x for x in decoder.empty_caches(2 + table.numel()).values()]
        if source.is_floating_point():
            encoded = model.get_encoder()(source)[0]
            _, caches = EncodeSound(decoder).stored(encoded, table, caches)
        else:
            length, encoded = length - 2, model.get_encoder()(source[:, :-2])[0]
            _, caches = EncodeText(decoder)(source, torch.tensor([length - 1]), table, caches)
        sources = torch.tensor([length - 1] * 2), table.expand(2, -1)
        for place in range(len(answer)):
            places = torch.tensor([max(place - 1, 0), place])
            logits, caches = Step(decoder)(answer[places, None], places, torch.tensor([[1], [0]]), *sources, caches)
            actual.append(logits[1])
        expected = decoder.logits(answer[None], encoded)[0]
    if not (torch.stack(actual) - expected).norm() <= 1e-3 * expected.norm():
        raise refusal(model, "with a plain key-value cache, its logits are not those of its own forward pass")
