"""Attention for one new token over a key-value cache."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tico.devices.ttnn.emulator.table import Fault, emulates


def place_in(cache: Tensor, position: Tensor) -> int:
    if not 0 <= int(position) < cache.shape[2]:
        raise Fault(f"the position {int(position)} is outside a cache of {cache.shape[2]}")
    return int(position)


def pages_up_to(cache: Tensor, pages: Tensor, count: int) -> Tensor:
    """Those of one sequence that hold its first `count` positions."""
    used = pages[: -(-count // cache.shape[2])].long()
    if not 0 < count <= len(pages) * cache.shape[2] or not 0 <= used.min() <= used.max() < len(cache):
        raise Fault(f"the position {count - 1} is outside its page table, or a page outside the cache")
    return used


@emulates("ttnn.experimental.nlp_create_qkv_heads_decode")
def nlp_create_qkv_heads_decode(x: Tensor, *, num_heads: int, num_kv_heads: int) -> tuple[Tensor, ...]:
    counts = [num_heads, num_kv_heads, num_kv_heads]
    return tuple(x.reshape(1, x.shape[2], sum(counts), -1).split(counts, 2))


@emulates("ttnn.experimental.paged_update_cache")
def paged_update_cache(
    cache: Tensor, new: Tensor, *, update_idxs_tensor: Tensor, page_table: Tensor | None = None
) -> Tensor:
    if page_table is None:
        return cache.select_scatter(new[0], 2, place_in(cache, update_idxs_tensor))
    size = cache.shape[2]  # in place, as ttnn does it: a copy of the whole cache would take most of a step
    for rows, position, pages in zip(new[0], update_idxs_tensor.tolist(), page_table):
        cache[pages_up_to(cache, pages, position + 1)[-1], :, position % size] = rows
    return cache


@emulates("ttnn.transformer.scaled_dot_product_attention_decode")
def scaled_dot_product_attention_decode(
    q: Tensor, k: Tensor, v: Tensor, *, cur_pos_tensor: Tensor, scale: float, **configs: Any
) -> Tensor:
    seen = place_in(k, cur_pos_tensor) + 1
    groups = q.reshape(1, k.shape[1], -1, q.shape[3])
    return ((groups @ k[:, :, :seen].mT * scale).softmax(-1) @ v[:, :, :seen]).reshape(q.shape)
