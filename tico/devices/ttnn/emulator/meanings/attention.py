"""Attention, and the splitting and merging of its heads."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.ttnn.emulator.table import emulates


@emulates("ttnn.transformer.scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    attention_sink: Tensor | None = None,
    **configs: Any,
) -> Tensor:
    if attn_mask is None and attention_sink is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").triu(1), -torch.inf)
    if attn_mask is not None:
        # As the kernel does, so a mask near float32's lowest overflows, and a row of -inf gives NaN.
        scores += attn_mask / scale
    if attention_sink is not None:
        scores = torch.cat([scores, attention_sink.expand(*scores.shape[:-1], 1)], -1)
    return scores.mul_(scale).softmax(-1)[..., : v.shape[2]] @ v


@emulates("ttnn.transformer.split_query_key_value_and_split_heads")
def split_query_key_value_and_split_heads(
    x: Tensor, *, num_heads: int, num_kv_heads: int | None = None, transpose_key: bool = True
) -> tuple[Tensor, ...]:
    counts = [num_heads, num_kv_heads or num_heads, num_kv_heads or num_heads]
    q, k, v = x.unflatten(-1, (sum(counts), -1)).transpose(1, 2).split(counts, 1)
    return q, k.mT if transpose_key else k, v


@emulates("ttnn.transformer.concatenate_heads")
def concatenate_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


@emulates("ttnn.experimental.rotary_embedding_hf")
def rotary_embedding_hf(x: Tensor, cos: Tensor, sin: Tensor, **configs: Any) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def times_each_tile(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.cat([part @ matrix[0, 0, : part.shape[-1], : part.shape[-1]] for part in x.split(32, -1)], -1)


@emulates("ttnn.experimental.rotary_embedding_llama")
def rotary_embedding_llama(x: Tensor, cos: Tensor, sin: Tensor, matrix: Tensor, **configs: Any) -> Tensor:
    return x * cos + times_each_tile(x, matrix) * sin
