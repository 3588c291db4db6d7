"""The experts of transformers. Its own ways to run them have shapes that depend on data, or copy them for each token.

All its architectures describe their experts in one way, so that `ExpertsInterface` can swap the implementation.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tico.passes.core.experts_ops import experts_in, experts_out

_STOCK = (None, "eager", "auto", "batched_mm", "grouped_mm")
"""These all compute the same. One that a user has registered may not, and is captured as it is."""


def _mixture(experts: Any, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
    def layer(name: str) -> tuple[Tensor, Tensor | None, bool]:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return getattr(experts, name), bias, experts.is_transposed

    has_gate = getattr(experts, "has_gate", True)
    first, last = layer("gate_up_proj" if has_gate else "up_proj"), layer("down_proj")
    rows = experts_in(tokens.to(first[0].dtype), choices, *first)
    rows = (experts._apply_gate(rows) if has_gate else experts.act_fn(rows)).to(last[0].dtype)
    if not getattr(experts, "has_post_expert_norm", False):
        return experts_out(rows, choices, scores, *last).to(tokens.dtype)
    rows = experts._apply_post_expert_norm(experts_in(rows, choices.reshape(-1, 1), *last), choices.flatten())
    return (rows.unflatten(0, choices.shape) * scores[..., None]).sum(1).to(tokens.dtype)


def whole_experts() -> AbstractContextManager[Any]:
    """While it lasts, this thread's experts run as two operators. No module and no config is changed."""
    moe, thread = sys.modules.get("transformers.integrations.moe"), get_ident()
    if moe is None:
        return nullcontext()

    def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        is_ours = torch.compiler.is_dynamo_compiling() or get_ident() == thread
        run = _mixture if is_ours else moe.grouped_mm_experts_forward
        return run(experts, hidden_states, top_k_index, top_k_weights)

    return patch.dict(moe.ALL_EXPERTS_FUNCTIONS._local_mapping, dict.fromkeys(_STOCK, forward))
