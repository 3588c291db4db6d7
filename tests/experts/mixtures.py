"""Small mixtures of experts of transformers, with random weights."""

import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from tests.support import Function

_COMMON = dict(vocab_size=96, hidden_size=64, intermediate_size=32, num_hidden_layers=1, use_cache=False)
_COMMON |= dict(num_attention_heads=2, num_key_value_heads=2, head_dim=32, num_experts_per_tok=2)
_COMMON |= dict(bos_token_id=0, eos_token_id=1, pad_token_id=1)
_GROUPED = dict(n_routed_experts=8, moe_intermediate_size=32, n_group=4, topk_group=2, first_k_dense_replace=0)
FAMILIES = {
    "mixtral": dict(num_local_experts=8),
    "qwen3_moe": dict(num_experts=8, moe_intermediate_size=32, norm_topk_prob=True),
    "gpt_oss": dict(num_local_experts=8, swiglu_limit=1.0),
    "qwen2_moe": dict(num_experts=8, moe_intermediate_size=32, shared_expert_intermediate_size=32),
    "olmoe": dict(num_experts=8),
    "granitemoe": dict(num_local_experts=8),
    "phimoe": dict(num_local_experts=8),
    "glm4_moe": _GROUPED,
    "deepseek_v3": _GROUPED | dict(q_lora_rank=32, kv_lora_rank=32, qk_rope_head_dim=32, qk_nope_head_dim=32),
    "llama4_text": dict(num_local_experts=8, num_experts_per_tok=1, intermediate_size_mlp=32),
    "nemotron_h": _GROUPED | dict(layers_block_type=["moe"], moe_shared_expert_intermediate_size=32),
    "ergo": dict(num_experts=8, moe_intermediate_size=32, num_dense_blocks=0),
}


def model(family, **changes):
    """Routers and biases start as zeros in some families, so all weights are drawn again, as checkpoints hold them."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    made = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in made.named_parameters():
        if "norm" not in name:
            weight.copy_(weight.normal_(0, config.hidden_size**-0.5).bfloat16())
    return made


def block(family, **changes):
    """The first layer's router and experts, from [1, tokens, hidden] to the same."""
    inner = next(part for part in model(family, **changes).modules() if hasattr(part, "experts"))
    return Function(lambda m, x: y[0] if isinstance(y := m.block(x), tuple) else y, block=inner).eval()


def tokens(count, width=64):
    return torch.randn(1, count, width, generator=torch.Generator().manual_seed(count))


def of_real_size(experts=128, hidden=2048, width=768, chosen=8):
    """A block of Qwen3-30B-A3B's shapes. Its weights are never written, so they take no memory."""
    sizes = dict(hidden_size=hidden, moe_intermediate_size=width, num_experts_per_tok=chosen)
    with torch.device("meta"):
        made = Qwen3MoeSparseMoeBlock(transformers.Qwen3MoeConfig(num_experts=experts, norm_topk_prob=True, **sizes))
    made.bfloat16().to_empty(device="cpu").requires_grad_(False).gate.weight.zero_()
    return made.eval()
