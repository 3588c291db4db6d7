"""Attention for one new token over a key-value cache. Its heads are [1, 1, heads, size], sharded on one core."""

from __future__ import annotations

from typing import Any

from tico.program.calls.attention import attention_multiply_adds, head_path
from tico.program.calls.table import (
    KernelPath,
    declares,
    destination_tiles,
    refuse_unless,
    require_dtype,
    require_interleaved,
    require_tiles,
)
from tico.program.specs import BFLOAT16, INT32, ROW_MAJOR, TILE_SIZE, Memory, Spec, TtnnObject


def on_one_core(width: int) -> TtnnObject:
    """The memory of one row of tiles, where `nlp_create_qkv_heads_decode` puts a sequence's heads."""
    return TtnnObject("ttnn.create_sharded_memory_config")(
        (TILE_SIZE, width),
        TtnnObject("ttnn.CoreGrid")(y=1, x=1),
        TtnnObject("ttnn.ShardStrategy.HEIGHT"),
        use_height_and_width_as_shard_shape=True,
    )


def heads_fit(size: int, compute_config: TtnnObject | None) -> bool:
    """Decode attention computes a head one register at a time, and leaves out a last part that does not fill one."""
    tiles, register = size // TILE_SIZE, destination_tiles(compute_config)
    return tiles <= register or tiles % register == 0


def _require_cache(cache: Spec, heads: Spec, position: Spec) -> None:
    require_tiles(cache, heads)
    require_dtype((BFLOAT16,), cache, heads)
    require_interleaved(cache)
    refuse_unless(cache.rank == 4 and cache.shape[0] == 1 and not cache.is_padded, "needs one sequence of whole tiles")
    refuse_unless(heads.rank == 4 and heads.shape[:2] == (1, 1), "takes one token")
    refuse_unless(heads.shape[3] == cache.shape[3], "needs one head size")
    refuse_unless(
        (position.shape, position.dtype, position.layout) == ((1,), INT32, ROW_MAJOR), "needs one int32 position"
    )


@declares("ttnn.experimental.nlp_create_qkv_heads_decode", priced_as="move")
def nlp_create_qkv_heads_decode(x: Spec, *, num_heads: int, num_kv_heads: int) -> tuple[Spec, ...]:
    """`x` is [1, 1, 1, all of Q, then all of K, then all of V]."""
    require_tiles(x)
    require_dtype((BFLOAT16,), x)
    require_interleaved(x)
    refuse_unless(x.shape[:-1] == (1, 1, 1), "takes one token")
    size, rest = divmod(x.shape[3], num_heads + 2 * num_kv_heads)
    refuse_unless(rest == 0 and size % TILE_SIZE == 0, "needs heads of whole tiles")
    counts = num_heads, num_kv_heads, num_kv_heads
    return tuple(x.like(shape=(1, 1, count, size), memory=Memory.SHARDED) for count in counts)


@declares("ttnn.experimental.paged_update_cache", writes=0, priced_as="move")
def paged_update_cache(cache: Spec, new: Spec, *, update_idxs_tensor: Spec) -> Spec:
    """With no page table, the cache is plain [1, heads, positions, size]. ttnn does not check the position."""
    _require_cache(cache, new, update_idxs_tensor)
    refuse_unless(new.shape[2] == cache.shape[1] <= TILE_SIZE, f"needs a row for each head, and at most {TILE_SIZE}")
    refuse_unless(not new.memory.is_interleaved, "needs sharded rows")
    return cache.like()


def _decode_path(q: Spec, k: Spec, v: Spec, *, program_config: TtnnObject | None = None, **options: Any) -> KernelPath:
    chunk = program_config.option("k_chunk_size") if program_config else TILE_SIZE
    return {
        "several chunks": k.shape[2] > chunk,
        "half a tile of heads": q.shape[2] <= TILE_SIZE // 2,
        "two tiles of heads": q.shape[2] > TILE_SIZE,
        **head_path(q),
    }


@declares(
    "ttnn.transformer.scaled_dot_product_attention_decode",
    compute_config="compute_kernel_config",
    multiply_adds=attention_multiply_adds,
    path=_decode_path,
    priced_as="reduction",
)
def scaled_dot_product_attention_decode(
    q: Spec,
    k: Spec,
    v: Spec,
    *,
    cur_pos_tensor: Spec,
    scale: float,
    program_config: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    """The query sees the cache up to and including its position."""
    _require_cache(k, q, cur_pos_tensor)
    refuse_unless(k == v, "needs K and V alike")
    refuse_unless(heads_fit(q.shape[3], compute_kernel_config), f"computes only a part of a head of {q.shape[3]}")
    refuse_unless(q.shape[2] <= 2 * TILE_SIZE, "is reported to hang with more than 64 heads")
    refuse_unless(q.shape[2] % k.shape[1] == 0, "needs a whole number of query heads for each key head")
    return q.like()
