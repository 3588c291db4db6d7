"""Language models with random weights, and a tokenizer of bytes. Nothing is downloaded."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tico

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
    "gpt2": dict(n_embd=64, n_layer=2, n_head=2),
    "qwen3": _GROUPED,
    "gpt_neox": _LAYERS,
    "mistral": _GROUPED | dict(sliding_window=40),
    "gemma2": _GROUPED,
    "phi3": _LAYERS | dict(num_hidden_layers=1),
    "bloom": dict(hidden_size=64, n_layer=1, n_head=2),
    "lfm2": _GROUPED | dict(layer_types=["conv", "full_attention"]),
}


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
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@cache
def exported(kind):
    """The model and its export. Only Llama has a chat template."""
    module = model(kind)
    return module, tico.convert_for_generation(module, tokenizer(TEMPLATE if kind == "llama" else None), CACHE_SIZE)


def greedy(module, tokens, count):
    """The new tokens, by transformers."""
    ids = torch.tensor([tokens])
    made = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return made[0, len(tokens) :].tolist()
