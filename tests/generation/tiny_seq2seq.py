"""Encoder-decoders with random weights, for the tokenizer of bytes in `tiny`."""

from functools import cache

import torch
import transformers

import tico
from tests.generation.tiny import tokenizer

_COMMON = dict(vocab_size=258, bos_token_id=0, eos_token_id=1, pad_token_id=0, decoder_start_token_id=0)
_T5 = dict(d_model=32, d_kv=32, d_ff=32, num_heads=2, num_layers=2, initializer_factor=2.0)
_T5 |= dict(relative_attention_num_buckets=8, relative_attention_max_distance=20)
BART = dict(d_model=64, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.3)
BART |= dict(encoder_attention_heads=2, decoder_attention_heads=2)
_LIKE_BART = ("bart", "marian", "mbart", "pegasus", "blenderbot", "blenderbot-small", "plbart", "mvp")
CONFIGS = {
    **dict.fromkeys(("t5", "mt5", "umt5"), _T5),
    **dict.fromkeys(_LIKE_BART, BART | dict(max_position_embeddings=160)),
}
CONFIGS["m2m_100"] = CONFIGS["bart"] | dict(decoder_start_token_id=1)  # it gives padding no position


def model(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | CONFIGS[kind] | changes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


@cache
def exported(kind):
    module = model(kind)
    return module, tico.convert_for_generation(module, tokenizer(), 160)


def greedy(module, tokens, count=None, **options):
    """The new tokens, by transformers."""
    ids, options = torch.tensor([tokens]), options | ({"max_new_tokens": count} if count else {})
    return module.generate(ids, attention_mask=torch.ones_like(ids), num_beams=1, **options)[0, 1:].tolist()
