"""Attention for one new token of each sequence. Their heads are [1, sequences, heads, size], on one core each."""

from __future__ import annotations

from collections.abc import Sequence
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
from tico.program.specs import BFLOAT8_B, BFLOAT16, INT32, ROW_MAJOR, TILE_SIZE, Memory, Spec, TtnnObject, round_up


def one_core_each(shape: Sequence[int]) -> TtnnObject:
    """The memory in which `nlp_create_qkv_heads_decode` leaves heads of this shape."""
    _, sequences, heads, size = shape
    grid = TtnnObject("device.compute_with_storage_grid_size")()
    cores = TtnnObject("ttnn.num_cores_to_corerangeset")(sequences, grid, True)
    return TtnnObject("ttnn.create_sharded_memory_config")(
        (round_up(heads), size),
        cores if sequences > 1 else TtnnObject("ttnn.CoreGrid")(y=1, x=1),
        TtnnObject("ttnn.ShardStrategy.HEIGHT"),
        use_height_and_width_as_shard_shape=True,
    )


def heads_fit(size: int, compute_config: TtnnObject | None) -> bool:
    """Decode attention computes a head one register at a time, and leaves out a last part that does not fill one."""
    tiles, register = size // TILE_SIZE, destination_tiles(compute_config)
    return tiles <= register or tiles % register == 0


def require_cache(cache: Spec, heads: Spec) -> None:
    require_tiles(cache, heads)
    require_dtype((BFLOAT16, BFLOAT8_B), cache, heads)
    require_interleaved(cache)
    refuse_unless(cache.rank == 4 and not cache.is_padded, "needs a cache of whole tiles")
    refuse_unless(heads.rank == 4 and heads.shape[0] == 1 and heads.shape[3] == cache.shape[3], "needs one head size")


def require_indices(x: Spec, shape: tuple[int, ...]) -> None:
    refuse_unless((x.shape, x.dtype, x.layout) == (shape, INT32, ROW_MAJOR), f"needs int32 rows of {list(shape)}")


def require_table(cache: Spec, table: Spec, sequences: int) -> None:
    refuse_unless(table.rank == 2, "needs a page table with a row for each sequence")
    require_indices(table, (sequences, table.shape[1]))
    refuse_unless(table.shape[1] <= cache.shape[0], "needs a cache with at least as many pages as its table names")


def require_decoding(q: Spec, k: Spec, v: Spec, positions: Spec | None, compute_config: TtnnObject | None) -> None:
    require_cache(k, q)
    if positions is not None:
        require_indices(positions, q.shape[1:2])
    refuse_unless(k == v, "needs K and V alike")
    refuse_unless(heads_fit(q.shape[3], compute_config), f"computes only a part of a head of {q.shape[3]}")
    refuse_unless(q.shape[2] <= 2 * TILE_SIZE, "is reported to hang with more than 64 heads")
    refuse_unless(q.shape[2] % k.shape[1] == 0, "needs a whole number of query heads for each key head")


def _split_path(x: Spec, *, num_heads: int, num_kv_heads: int) -> KernelPath:
    return {"several sequences": x.shape[2] > 1, "two tiles of heads": num_heads > TILE_SIZE}


@declares("ttnn.experimental.nlp_create_qkv_heads_decode", priced_as="move", path=_split_path)
def nlp_create_qkv_heads_decode(x: Spec, *, num_heads: int, num_kv_heads: int) -> tuple[Spec, ...]:
    """`x` is [1, 1, sequences, all of Q, then all of K, then all of V]."""
    require_tiles(x)
    require_dtype((BFLOAT16,), x)
    require_interleaved(x)
    refuse_unless(x.shape[:2] == (1, 1) and x.shape[2] <= TILE_SIZE, f"takes at most {TILE_SIZE} tokens")
    size, rest = divmod(x.shape[3], num_heads + 2 * num_kv_heads)
    refuse_unless(rest == 0 and size % TILE_SIZE == 0, "needs heads of whole tiles")
    counts = num_heads, num_kv_heads, num_kv_heads
    return tuple(x.like(shape=(1, x.shape[2], count, size), memory=Memory.SHARDED) for count in counts)


@declares(
    "ttnn.experimental.paged_update_cache",
    writes=0,
    exact=True,
    path=lambda cache, new, **places: {"several sequences": new.shape[1] > 1},
)
def paged_update_cache(cache: Spec, new: Spec, *, update_idxs_tensor: Spec, page_table: Spec | None = None) -> Spec:
    """With no page table, the cache is plain [1, heads, positions, size]. ttnn does not check the position."""
    require_cache(cache, new)
    require_indices(update_idxs_tensor, new.shape[1:2])
    if page_table is None:
        refuse_unless(cache.shape[0] == new.shape[1] == 1, "takes one sequence")
    else:
        require_table(cache, page_table, new.shape[1])
    refuse_unless(new.shape[2] == cache.shape[1] <= TILE_SIZE, f"needs a row for each head, and at most {TILE_SIZE}")
    refuse_unless(not new.memory.is_interleaved, "needs sharded rows")
    return cache.like()


def decode_path(q: Spec, k: Spec, v: Spec, *, program_config: TtnnObject | None = None, **options: Any) -> KernelPath:
    chunk = program_config.option("k_chunk_size") if program_config else TILE_SIZE
    return {
        "several chunks": k.shape[2] > chunk,
        "half a tile of heads": q.shape[2] <= TILE_SIZE // 2,
        "two tiles of heads": q.shape[2] > TILE_SIZE,
        "several sequences": q.shape[1] > 1,
        **head_path(q),
    }


@declares(
    "ttnn.transformer.scaled_dot_product_attention_decode",
    compute_config="compute_kernel_config",
    multiply_adds=attention_multiply_adds,
    path=decode_path,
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
    require_decoding(q, k, v, cur_pos_tensor, compute_kernel_config)
    refuse_unless(k.shape[0] == q.shape[1] == 1, "takes one sequence")
    return q.like()
