"""Language models with the widths of real ones. Each gives its model, and each shape of an Engine with inputs."""

from functools import partial

import torch

import tico
from tests.generation import tiny, tiny_seq2seq
from tests.support import ROOT
from tico.generation.entries import STEP, fixed, for_decoding, with_pages
from tico.generation.seq2seq.runner import Shapes
from tico.generation.settings import PAGE_SIZE
from tico.runtime.circle_model import open_model

_PAGES, _COLUMNS = 256, 128


def _seq2seq(make):
    model = with_pages(open_model(make()), 1 + _PAGES, PAGE_SIZE)
    shapes = Shapes(model, 8, is_chip=True)
    longest = shapes.settings.longest_answer
    entries = shapes.entries().values()
    return model, [(one, [_for_seq2seq(x, one.graph.inputs, longest) for x in one.graph.inputs]) for one in entries]


def _for_seq2seq(x, inputs, longest):
    """Positions lie anywhere in their tables, and no page is written twice."""
    if x.dtype.is_float:
        return torch.randn(x.shape)
    if x.name.endswith("pages"):
        return 1 + torch.randperm(_PAGES)[: x.numel].view(x.shape)
    if x.name == "input_ids":
        return torch.randint(256, x.shape)
    table = "source_pages" if x.name == "source_last" else "pages"
    return torch.randint(min(PAGE_SIZE * next(y.shape[1] for y in inputs if y.name == table), longest) - 8, x.shape)


def _wide_t5():
    """One layer of t5-small's sizes, whose longer buckets get other blocks and chunks."""
    sizes = dict(d_model=512, d_kv=64, d_ff=2048, num_heads=8, num_layers=1, initializer_factor=1.0)
    return tico.convert_for_generation(tiny_seq2seq.model("t5", **sizes), tiny.tokenizer())


def _causal(kind, sizes, chunks):
    module = tiny.model(kind, num_hidden_layers=2 if chunks else 1, initializer_range=0.02, **sizes)
    model = with_pages(open_model(tico.convert_for_generation(module, tiny.tokenizer(), 64)), 1 + _PAGES, PAGE_SIZE)
    step, columns = model.entries[STEP], min(_COLUMNS, module.config.max_position_embeddings // PAGE_SIZE)
    entries = [for_decoding(step, rows, columns) for rows in (1, 8, 32)] + [fixed(step, 1, n, columns) for n in chunks]
    return model, [(entry, _for_causal(entry)) for entry in entries]


def _for_causal(entry):
    """A prefill follows 128 tokens. Each sequence has its share of the pages, and is decoded in its first 8."""
    shapes = {x.name: x.static_shape for x in entry.graph.inputs}
    (rows, tokens), pages = shapes["input_ids"], torch.zeros(shapes["pages"], dtype=torch.int64)
    pages[:, : _PAGES // rows] = 1 + torch.randperm(_PAGES).view(rows, -1)[:, : pages.shape[1]]
    position = torch.randint(8 * PAGE_SIZE, (rows,)) if tokens == 1 else torch.tensor([128])
    given = dict(input_ids=torch.randint(256, (rows, tokens)), position=position, pages=pages)
    return [given.get(name, torch.tensor([tokens - 1])) for name in shapes]


def _llama(hidden, intermediate, heads, key_heads):
    sizes = dict(hidden_size=hidden, intermediate_size=intermediate, head_dim=hidden // heads)
    return sizes | dict(num_attention_heads=heads, num_key_value_heads=key_heads, max_position_embeddings=8192)


SEQ2SEQ = {
    "t5": partial(_seq2seq, lambda: ROOT / "tests/stored/v2/generation/t5.circle"),
    "whisper": partial(_seq2seq, lambda: ROOT / "tests/stored/v2/tasks/transcribe.circle"),
    "wide": partial(_seq2seq, _wide_t5),
}
CAUSAL = {
    "smollm2": partial(_causal, "llama", _llama(576, 1536, 9, 3), (32, 128, 512, 2048)),
    "gpt2": partial(_causal, "gpt2", dict(n_embd=768, n_head=12), (32, 128, 512)),
    # Its prefill would take the simulator hours.
    "llama-8b": partial(_causal, "llama", _llama(4096, 14336, 32, 8), ()),
}
