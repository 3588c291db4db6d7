"""Language models with random weights, and a tokenizer of bytes. Nothing is downloaded."""

from dataclasses import replace
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tico
from tico.generation.engine.opening import open_runner
from tico.generation.engine.runner import Row
from tico.runtime.circle_model import open_model

CACHE_SIZE = 96
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}{% generation %}<s>assistant: {% endgeneration %}{% endif %}"
)
_COMMON = dict(vocab_size=258, bos_token_id=0, eos_token_id=1, pad_token_id=1, initializer_range=0.1)
_LAYERS = dict(hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=96)
_GROUPED = _LAYERS | dict(num_key_value_heads=2, head_dim=32)
CONFIGS = {
    "llama": _GROUPED | dict(tie_word_embeddings=True),
    "gpt2": dict(n_embd=64, num_hidden_layers=2, n_head=2),
    "qwen3": _GROUPED,
    "gpt_neox": _LAYERS,
    "mistral": _GROUPED | dict(sliding_window=40),
    "gemma2": _GROUPED | dict(sliding_window=24, attn_logit_softcapping=2.0, query_pre_attn_scalar=16),
    "gemma3_text": _GROUPED | dict(sliding_window=24, layer_types=["sliding_attention", "full_attention"]),
    "gpt_oss": _GROUPED | dict(sliding_window=24, num_local_experts=4, num_experts_per_tok=2),
    "mixtral": _GROUPED | dict(num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": _GROUPED | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "qwen2_moe": _GROUPED
    | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32),
    "llama4_text": _GROUPED
    | dict(attention_chunk_size=24, floor_scale=16, attn_scale=0.5, no_rope_layers=[1, 0], num_local_experts=2)
    | dict(intermediate_size_mlp=96, interleave_moe_layer_step=2),
    "phi3": _LAYERS | dict(num_hidden_layers=1),
    "bloom": dict(hidden_size=64, n_layer=1, n_head=2),
    "lfm2": _GROUPED | dict(layer_types=["conv", "full_attention"]),
}
WIDE = {
    "llama": dict(hidden_size=1536, intermediate_size=4096, num_attention_heads=24, num_key_value_heads=8, head_dim=64),
    "gpt2": dict(n_embd=1536, n_inner=4096, n_head=24),
}
WIDE = {kind: sizes | dict(num_hidden_layers=1, initializer_range=0.02) for kind, sizes in WIDE.items()}
"""One layer with rows and weights that are large enough to be sharded."""
EAGER = {"gemma2": {"attn_implementation": "eager"}}
"""Fused attention has no cap."""


def tokenizer(template=None):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: place for place, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def model(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | CONFIGS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, **EAGER.get(kind, {})).eval()


@cache
def exported(kind):
    """The model and its export. Only Llama has a chat template."""
    module = model(kind)
    return module, tico.convert_for_generation(module, tokenizer(TEMPLATE if kind == "llama" else None), CACHE_SIZE)


def with_settings(**changes):
    """The exported Llama, with other settings in its file."""
    made = open_model(exported("llama")[1])
    return tico.CircleModel(replace(made, settings={"generation": made.settings["generation"] | changes}))


def greedy(module, tokens, count):
    """The new tokens, by transformers."""
    ids = torch.tensor([tokens])
    made = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return made[0, len(tokens) :].tolist()


def forced_logits(module, model, lengths, device, steps=2, **options):
    """The logits after prompts of these lengths and after each of a few more tokens, decoded as one batch.

    Returns those of the runner on `device`, and those of the module.
    """
    generator, count = torch.Generator().manual_seed(0), len(lengths)
    texts = [torch.randint(2, 258, (length + steps,), generator=generator).tolist() for length in lengths]
    room = 128 * -(-max(map(len, texts)) // 128)
    runner = open_runner(model, device, count, count * room, room, fallback=False, **options)
    tables = (1 + torch.randperm(runner.pages, generator=generator)).view(count, -1).tolist()
    with runner.loaded:
        logits = [torch.stack([runner.prefill_all(Row(text[:-steps], 0, pages)) for text, pages in zip(texts, tables)])]
        for back in range(steps, 0, -1):
            rows = [Row([text[-back]], len(text) - back, pages) for text, pages in zip(texts, tables)]
            logits.append(runner.decode(rows))
    with torch.no_grad():
        expected = [module(torch.tensor([text])).logits[0, -steps - 1 :] for text in texts]
    return torch.stack(logits, 1), torch.stack(expected)
