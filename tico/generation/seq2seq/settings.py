"""What the file of an encoder-decoder holds beside its entry points `encode` and `step`."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from tico.errors import FileFormatError
from tico.generation.entries import ENCODE, STEP
from tico.generation.seq2seq.rules import Rules
from tico.generation.settings import PAGE_SIZE, SEQ2SEQ, TOKENIZER, cache_shape
from tico.ir import DType, Graph, Model
from tico.ir.dims import as_linear, is_static

_LONGEST = 1 << 20


@dataclass(frozen=True)
class Seq2Seq:
    longest_source: int
    """The most positions of the encoder. One that takes sound always has so many."""
    longest_answer: int
    """The decoder's positions, of which the start token takes the first."""
    source_vocabulary: int
    """0 if the encoder takes sound."""
    position_bias: bool
    """Self-attention then reads all the pages in its table, so a narrow table is quicker."""
    rules: Rules


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def vocabulary_of(model: Model) -> int:
    return int(model.entries[STEP].graph.outputs[0].shape[1])


def _takes(graph: Graph, ranks: dict[str, int], symbols: int) -> bool:
    """Whether the inputs are these integers, with so many dynamic dimensions."""
    inputs = [x for x in graph.inputs if x.name != "input_features"]
    dims = {dim for x in inputs for dim in x.shape if not isinstance(dim, int)}
    is_dynamic = len(dims) == symbols and all((linear := as_linear(dim)) and linear[1:] == (1, 0) for dim in dims)
    return is_dynamic and [(x.name, x.rank, x.dtype) for x in inputs] == [(*one, DType.INT64) for one in ranks.items()]


def _gives_rows(graph: Graph) -> bool:
    return [(x.rank, x.dtype.is_float) for x in graph.outputs] == [(2, True)] and is_static(graph.outputs[0].shape[1:])


def _is_encoder(graph: Graph, settings: Seq2Seq) -> bool:
    if settings.source_vocabulary:
        return len(graph.inputs) == 3 and _takes(graph, {"input_ids": 2, "last": 1, "pages": 2}, 2)
    if len(graph.inputs) != 2 or not _takes(graph, {"pages": 2}, 0):
        return False
    features, pages = graph.inputs
    is_sound = features.rank == 3 and features.dtype.is_float and is_static(features.shape) and features.shape[0] == 1
    return is_sound and pages.shape == (1, pages_for(settings.longest_source))


def _faults(model: Model, settings: Seq2Seq) -> Iterator[str]:
    """The reader has checked their form. Take only the first fault, since each check relies on those before it."""
    encode, step = (model.entries.get(name) for name in (ENCODE, STEP))
    if not all(0 < length <= _LONGEST for length in (settings.longest_source, settings.longest_answer)):
        yield "a length is out of range"
    if not (encode and _is_encoder(encode.graph, settings) and _gives_rows(encode.graph)):
        yield f"the entry point {ENCODE} is missing, or is no encoder"
    ranks = {"input_ids": 2, "position": 1, "pages": 2, "source_last": 1, "source_pages": 2}
    if not (step and len(step.graph.inputs) == len(ranks) and _takes(step.graph, ranks, 3) and _gives_rows(step.graph)):
        yield f"the entry point {STEP} is missing, or is no step of a decoder"
    pages, page_size = cache_shape(model)
    if page_size != PAGE_SIZE or pages < 3:
        yield f"the cache is not in pages of {PAGE_SIZE} tokens"
    if max(settings.rules.tokens()) >= vocabulary_of(model):
        yield "a rule names a token that the model lacks"
    if not 0.01 <= settings.rules.repetition_penalty <= 100 or [] in settings.rules.banned:
        yield "a rule is out of range"
    if TOKENIZER not in model.assets:
        yield "there is no tokenizer"


def _known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    return {field.name: stored[field.name] for field in fields(kind)}


def seq2seq_of(model: Model) -> Seq2Seq:
    if SEQ2SEQ not in model.settings:
        raise FileFormatError("The file's encoder-decoder settings are missing. Export it again.")
    stored = _known(Seq2Seq, model.settings[SEQ2SEQ])
    stored["rules"] = Rules(**_known(Rules, stored["rules"]))
    settings = Seq2Seq(**stored)
    if fault := next(_faults(model, settings), None):
        raise FileFormatError(f"The file's encoder-decoder settings are damaged ({fault}). Export it again.")
    return settings
