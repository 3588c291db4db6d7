"""A cache [pages, key heads, page size, head size] that is read and filled through a page table."""

from __future__ import annotations

from typing import Any

import numpy as np

from tico.program.calls.attention import attention_buffers, head_path
from tico.program.calls.decoding import decode_path, require_cache, require_decoding, require_indices, require_table
from tico.program.calls.table import KernelPath, declares, few_tiles, refuse_unless, require_interleaved, require_tiles
from tico.program.specs import TILE_SIZE, Spec, TtnnObject, round_up

TABLE_ALIGNMENT = 8
"""Chunked attention reads its page table in pieces of 32 bytes."""


def _one_page(q: Spec, k: Spec, *others: Spec, **options: Any) -> int:
    """The least that a query sees. How much it does see depends on its position."""
    return 2 * k.shape[2]


def _reach(cache: Spec, table: Spec) -> Spec:
    return cache.like(shape=(table.shape[0], cache.shape[1], table.shape[1] * cache.shape[2], cache.shape[3]))


def _decode_path(q: Spec, k: Spec, v: Spec, *, page_table_tensor: Spec, **options: Any) -> KernelPath:
    return {
        **(decode_path(q, _reach(k, page_table_tensor), v, **options) or {}),
        "window": "sliding_window_size" in options,
    }


@declares("ttnn.experimental.paged_fill_cache", writes=0, exact=True, buffer_bytes=few_tiles)
def paged_fill_cache(cache: Spec, new: Spec, page_table: Spec, *, batch_idx: int) -> Spec:
    """`new` [1, heads, tokens, size] goes to the table's pages, from its first."""
    require_cache(cache, new)
    require_interleaved(new)
    require_table(cache, page_table, 1)
    refuse_unless(new.dtype is cache.dtype, "copies tiles as they are, so it needs one format")
    refuse_unless(new.shape[1:3] == (cache.shape[1], page_table.shape[1] * cache.shape[2]), "fills whole pages")
    return cache.like()


@declares(
    "ttnn.transformer.paged_scaled_dot_product_attention_decode",
    compute_config="compute_kernel_config",
    multiply_adds=_one_page,
    path=_decode_path,
    priced_as="paged decoding",
    caches=(1, 2),
    from_dram=("attention_sink", "attn_mask"),
)
def paged_scaled_dot_product_attention_decode(
    q: Spec,
    k: Spec,
    v: Spec,
    *,
    page_table_tensor: Spec,
    scale: float,
    cur_pos_tensor: Spec | None = None,
    is_causal: bool = True,
    attn_mask: Spec | None = None,
    attention_sink: Spec | None = None,
    sliding_window_size: int | None = None,
    program_config: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    """`q` is [1, sequences, heads, size]. The sinks are the first column of their tensor.

    With a mask in place of the positions, each sequence sees all the pages in its table.
    """
    require_decoding(q, k, v, cur_pos_tensor, compute_kernel_config)
    require_table(k, page_table_tensor, q.shape[1])
    require_tiles(attention_sink, attn_mask)
    refuse_unless(is_causal == (attn_mask is None) == (cur_pos_tensor is not None), "takes positions or a mask")
    if attn_mask is not None:
        shape = (q.shape[1], 1, q.shape[2], _reach(k, page_table_tensor).shape[2])
        refuse_unless((attn_mask.shape, attn_mask.dtype) == (shape, k.dtype), "needs a row of the mask for each head")
        refuse_unless(scale == 1, "scales the mask with the scores")
    refuse_unless(
        attention_sink is None or attention_sink.shape == (q.shape[2], TILE_SIZE), "needs a row for each sink"
    )
    return q.like()


def _chunk_path(q: Spec, k: Spec, v: Spec, table: Spec, *, program_config: TtnnObject, **options: Any) -> KernelPath:
    several = table.shape[1] * k.shape[2] > program_config.option("k_chunk_size")
    return {"several chunks": several, "window": "sliding_window_size" in options, **head_path(q)}


@declares(
    "ttnn.transformer.chunked_scaled_dot_product_attention",
    compute_config="compute_kernel_config",
    multiply_adds=_one_page,
    path=_chunk_path,
    priced_as="paged prefill",
    caches=(1, 2),
    buffer_bytes=lambda q, k, v, table, **options: attention_buffers(q, k, v, **options) + 8 * table.shape[1],
    from_dram=("attention_sink",),
)
def chunked_scaled_dot_product_attention(
    q: Spec,
    k: Spec,
    v: Spec,
    page_table: Spec,
    *,
    chunk_start_idx_tensor: Spec,
    scale: float,
    program_config: TtnnObject,
    attention_sink: Spec | None = None,
    sliding_window_size: int | None = None,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    """Causal, for q [1, heads, tokens, size]. ttnn does not check that both chunk sizes divide the start."""
    require_cache(k, q)
    require_interleaved(q)
    refuse_unless(float(np.float32(scale)) == scale, "takes only a scale that float32 holds exactly")
    require_indices(chunk_start_idx_tensor, (1,))
    require_indices(page_table, (1, round_up(page_table.shape[-1], TABLE_ALIGNMENT)))
    refuse_unless(k == v and q.shape[1] % k.shape[1] == 0, "needs K and V alike, and whole groups of query heads")
    refuse_unless(
        attention_sink is None or attention_sink.shape == (1, q.shape[1], 1, 1), "needs one sink for each head"
    )
    return q.like()
