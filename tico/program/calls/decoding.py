"""Attention for one new token over a key-value cache. Its heads are [1, 1, heads, size], sharded on one core."""

from __future__ import annotations

from typing import Any

from tico.program.calls.attention import attention_multiply_adds, head_path
from tico.program.calls.table import (
    KernelPath,
    declares,
    destination_tiles,
    require,
    require_dtype,
    require_interleaved,
    require_tiles,
)
from tico.program.specs import BFLOAT16, INT32, ROW_MAJOR, TILE_SIZE, Memory, Spec, Symbol


def on_one_core(width: int) -> Symbol:
    """The memory of one row of tiles, where `nlp_create_qkv_heads_decode` puts a sequence's heads."""
    return Symbol("ttnn.create_sharded_memory_config")(
        (TILE_SIZE, width),
        Symbol("ttnn.CoreGrid")(y=1, x=1),
        Symbol("ttnn.ShardStrategy.HEIGHT"),
        use_height_and_width_as_shard_shape=True,
    )


def heads_fit(size: int, compute_config: Symbol | None) -> bool:
    """Decode attention computes a head one register at a time, and leaves out a last part that does not fill one."""
    tiles, register = size // TILE_SIZE, destination_tiles(compute_config)
    return tiles <= register or tiles % register == 0


def _require_cache(cache: Spec, heads: Spec, position: Spec) -> None:
    require_tiles(cache, heads)
    require_dtype((BFLOAT16,), cache, heads)
    require_interleaved(cache)
    require(cache.rank == 4 and cache.shape[0] == 1 and not cache.is_padded, "needs one sequence of whole tiles")
    require(heads.rank == 4 and heads.shape[:2] == (1, 1), "takes one token")
    require(heads.shape[3] == cache.shape[3], "needs one head size")
    require((position.shape, position.dtype, position.layout) == ((1,), INT32, ROW_MAJOR), "needs one int32 position")


@declares("ttnn.experimental.nlp_create_qkv_heads_decode")
def nlp_create_qkv_heads_decode(x: Spec, *, num_heads: int, num_kv_heads: int) -> tuple[Spec, ...]:
    """`x` is [1, 1, 1, all of Q, then all of K, then all of V]."""
    require_tiles(x)
    require_dtype((BFLOAT16,), x)
    require_interleaved(x)
    require(x.shape[:-1] == (1, 1, 1), "takes one token")
    size, rest = divmod(x.shape[3], num_heads + 2 * num_kv_heads)
    require(rest == 0 and size % TILE_SIZE == 0, "needs heads of whole tiles")
    counts = num_heads, num_kv_heads, num_kv_heads
    return tuple(x.like(shape=(1, 1, count, size), memory=Memory.SHARDED) for count in counts)


@declares("ttnn.experimental.paged_update_cache", writes=0)
def paged_update_cache(cache: Spec, new: Spec, *, update_idxs_tensor: Spec) -> Spec:
    """With no page table, the cache is plain [1, heads, positions, size]. ttnn does not check the position."""
    _require_cache(cache, new, update_idxs_tensor)
    require(new.shape[2] == cache.shape[1] <= TILE_SIZE, f"needs a row for each head, and at most {TILE_SIZE}")
    require(not new.memory.is_interleaved, "needs sharded rows")
    return cache.like()


def _decode_path(q: Spec, k: Spec, v: Spec, *, program_config: Symbol | None = None, **options: Any) -> KernelPath:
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
)
def scaled_dot_product_attention_decode(
    q: Spec,
    k: Spec,
    v: Spec,
    *,
    cur_pos_tensor: Spec,
    scale: float,
    program_config: Symbol | None = None,
    compute_kernel_config: Symbol | None = None,
) -> Spec:
    """The query sees the cache up to and including its position."""
    _require_cache(k, q, cur_pos_tensor)
    require(k == v, "needs K and V alike")
    require(heads_fit(q.shape[3], compute_kernel_config), f"computes only a part of a head of {q.shape[3]}")
    require(q.shape[2] <= 2 * TILE_SIZE, "is reported to hang with more than 64 heads")
    require(q.shape[2] % k.shape[1] == 0, "needs a whole number of query heads for each key head")
    return q.like()
