"""Filling a paged cache, and attention through a page table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tico.devices.ttnn.emulator.meanings.decoding import pages_up_to
from tico.devices.ttnn.emulator.table import Fault, emulates
from tico.program.specs import TtnnObject


class Seen(NamedTuple):
    """One sequence's attention, with the query heads that share a key head as rows of one matrix."""

    q: Tensor
    keys: Tensor
    values: Tensor
    hidden: Tensor
    sinks: Tensor | None
    bias: Tensor | None = None

    def mixed(self, scale: float) -> Tensor:
        scores = (self.q @ self.keys.mT).masked_fill(self.hidden, -torch.inf)
        scores = scores if self.bias is None else scores + self.bias
        scores = scores if self.sinks is None else torch.cat([scores, self.sinks], -1)
        return (scores * scale).softmax(-1)[..., : self.keys.shape[1]] @ self.values


def _seen(q: Tensor, k: Tensor, v: Tensor, pages: Tensor, start: int, window: int | None, sinks: Tensor | None) -> Seen:
    """For q [heads, tokens, size]."""
    (heads, tokens, size), groups = q.shape, k.shape[1]
    used = pages_up_to(k, pages, start + tokens)
    keys, values = (x[used].transpose(0, 1).flatten(1, 2)[:, : start + tokens] for x in (k, v))
    behind = start + torch.arange(tokens, device="cpu")[:, None] - torch.arange(start + tokens, device="cpu")
    hidden = ((behind < 0) | (behind >= (window or start + tokens))).repeat(heads // groups, 1)
    sinks = None if sinks is None else sinks.reshape(-1).repeat_interleave(tokens).view(groups, -1, 1)
    return Seen(q.reshape(groups, -1, size), keys, values, hidden, sinks)


def seen_in_decoding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    page_table_tensor: Tensor,
    cur_pos_tensor: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attention_sink: Tensor | None = None,
    sliding_window_size: int | None = None,
    **others: Any,
) -> Iterator[Seen]:
    sinks = None if attention_sink is None else attention_sink[:, 0]
    for row, (heads, pages) in enumerate(zip(q[0], page_table_tensor)):
        position = len(pages) * k.shape[2] - 1 if cur_pos_tensor is None else int(cur_pos_tensor[row])
        seen = _seen(heads[:, None], k, v, pages, position, sliding_window_size, sinks)
        yield seen if attn_mask is None else seen._replace(bias=attn_mask[row].reshape(k.shape[1], -1, position + 1))


def seen_in_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    page_table: Tensor,
    *,
    chunk_start_idx_tensor: Tensor,
    program_config: TtnnObject,
    attention_sink: Tensor | None = None,
    sliding_window_size: int | None = None,
    **others: Any,
) -> Seen:
    start = int(chunk_start_idx_tensor)
    if any(start % program_config.option(name) for name in ("q_chunk_size", "k_chunk_size")):
        raise Fault(f"the chunks do not divide the start, {start}")
    return _seen(q[0], k, v, page_table[0], start, sliding_window_size, attention_sink)


@emulates("ttnn.experimental.paged_fill_cache")
def paged_fill_cache(cache: Tensor, new: Tensor, page_table: Tensor, *, batch_idx: int) -> Tensor:
    pages = pages_up_to(cache, page_table[batch_idx], new.shape[2])
    return cache.index_copy_(0, pages, new[0].unflatten(1, (len(pages), -1)).transpose(0, 1))


@emulates("ttnn.transformer.paged_scaled_dot_product_attention_decode")
def paged_decode_attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float, **options: Any) -> Tensor:
    return torch.stack([seen.mixed(scale) for seen in seen_in_decoding(q, k, v, **options)]).reshape(q.shape)


@emulates("ttnn.transformer.chunked_scaled_dot_product_attention")
def chunked_attention(q: Tensor, *operands: Tensor, scale: float, **options: Any) -> Tensor:
    return seen_in_prefill(q, *operands, **options).mixed(scale).reshape(q.shape)
