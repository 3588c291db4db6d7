"""Attention, and the splitting and merging of its heads."""

from __future__ import annotations

from typing import Any

from tico.program.calls.table import (
    FLOAT32_DESTINATION_TILES,
    FLOAT32_TILE_BYTES,
    KernelPath,
    declares,
    few_tiles,
    refuse_unless,
    require_dtype,
    require_interleaved,
    require_tiles,
    tile_bytes,
    tiles_of,
)
from tico.program.specs import BFLOAT4_B, BFLOAT8_B, BFLOAT16, FLOATS, TILE_SIZE, Spec, TtnnObject, round_up

HIDDEN = -(2.0**100)
"""What a mask holds for a key that gets no weight. It stays finite when ttnn divides it by the scale."""


def _require_head_size(size: int) -> None:
    refuse_unless(size % TILE_SIZE == 0, f"needs a head size that is a multiple of {TILE_SIZE}")


def _mask_fill(*operands: Spec, attn_mask: Spec | None = None, **options: Any) -> dict[int | str, float]:
    """Given a mask, the kernel reads its last tile whole, and nothing else hides the keys that are only padding."""
    return {"attn_mask": HIDDEN} if attn_mask and attn_mask.shape[3] % TILE_SIZE else {}


def head_path(x: Spec) -> dict[str, bool]:
    """A head that outgrows the destination register is computed in blocks, which need not divide it."""
    tiles = tiles_of(x.shape[3])
    return {f"head of {tiles} tiles": tiles > FLOAT32_DESTINATION_TILES}


def attention_multiply_adds(q: Spec, k: Spec, v: Spec, **options: Any) -> int:
    return 2 * k.shape[2]


def _attention_path(
    q: Spec, k: Spec, v: Spec, *, program_config: TtnnObject | None = None, **options: Any
) -> KernelPath:
    chunk = program_config.option("k_chunk_size") if program_config else TILE_SIZE
    queries = program_config.option("q_chunk_size") if program_config else TILE_SIZE
    return {
        "padded chunk of queries": round_up(q.shape[2]) % queries,
        "padded chunk of keys": round_up(k.shape[2]) % chunk,
        "padded keys": k.shape[2] % TILE_SIZE,
        "several chunks": k.shape[2] > chunk,
        **head_path(q),
    }


def attention_buffers(q: Spec, k: Spec, v: Spec, *, program_config: TtnnObject | None = None, **options: Any) -> int:
    """Two chunks each of Q, K, V and the mask; the scores, the running results, and the statistics of each row."""
    names = "q_chunk_size", "k_chunk_size"
    queries, keys = (tiles_of(program_config.option(name)) if program_config else 1 for name in names)
    size = tiles_of(q.shape[3])
    chunks = (2 * queries + 4 * keys) * size * tile_bytes(q) + 2 * queries * keys * 2048
    return chunks + (queries * (keys + 2 * size + 8) + 8) * FLOAT32_TILE_BYTES


@declares(
    "ttnn.transformer.scaled_dot_product_attention",
    needs_fill=_mask_fill,
    compute_config="compute_kernel_config",
    multiply_adds=attention_multiply_adds,
    path=_attention_path,
    priced_as="attention",
    buffer_bytes=attention_buffers,
    from_dram=("attn_mask", "attention_sink"),
)
def scaled_dot_product_attention(
    q: Spec,
    k: Spec,
    v: Spec,
    *,
    attn_mask: Spec | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    attention_sink: Spec | None = None,
    program_config: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    """Operands are [batch, heads, sequence, size]. Note that `is_causal` is on by default."""
    require_tiles(q, k, v, attn_mask, attention_sink)
    require_dtype((BFLOAT16, BFLOAT8_B, BFLOAT4_B), q, k, v, attn_mask, attention_sink)
    require_interleaved(q, k, v)
    refuse_unless(q.rank == k.rank == 4 and k.shape == v.shape, "needs rank 4, with K and V alike")
    batch, heads, queries, size = q.shape
    _require_head_size(size)
    refuse_unless((k.shape[0], k.shape[3]) == (batch, size), "needs one batch and one head size")
    refuse_unless(heads % k.shape[1] == 0, "needs a whole number of query heads for each key head")
    refuse_unless(not is_causal or queries == k.shape[2], "is causal only with as many keys as queries")
    refuse_unless(attention_sink is None or attention_sink.shape == (1, heads, 1, 1), "needs one sink for each head")
    if attn_mask is not None:
        refuse_unless(not is_causal, "takes a mask or is causal, not both")
        refuse_unless(attn_mask.shape[2:] == (queries, k.shape[2]), "needs a mask row for each query")
        fits = attn_mask.shape[0] in (1, batch) and attn_mask.shape[1] in (1, heads)
        refuse_unless(fits, "cannot broadcast this mask")
    return q.like()


@declares("ttnn.transformer.split_query_key_value_and_split_heads", priced_as="move", buffer_bytes=few_tiles)
def split_query_key_value_and_split_heads(
    x: Spec, *, num_heads: int, num_kv_heads: int | None = None, transpose_key: bool = True
) -> tuple[Spec, ...]:
    """`x` is [batch, sequence, all of Q, then all of K, then all of V]."""
    require_tiles(x)
    require_dtype(FLOATS, x)
    refuse_unless(x.rank == 3, "needs rank 3")
    batch, sequence, width = x.shape
    kv_heads = num_kv_heads or num_heads
    size, rest = divmod(width, num_heads + 2 * kv_heads)
    refuse_unless(rest == 0, "needs heads of one size")
    _require_head_size(size)
    q, v = (x.like(shape=(batch, heads, sequence, size)) for heads in (num_heads, kv_heads))
    return q, v.like(shape=(batch, kv_heads, size, sequence)) if transpose_key else v, v


def _row_of_heads(x: Spec) -> int:
    return 2 * x.shape[1] * tiles_of(x.shape[3]) * tile_bytes(x)


@declares("ttnn.transformer.concatenate_heads", priced_as="move", buffer_bytes=_row_of_heads)
def concatenate_heads(x: Spec) -> Spec:
    require_tiles(x)
    require_dtype(FLOATS, x)
    refuse_unless(x.rank == 4, "needs rank 4")
    batch, heads, sequence, size = x.shape
    _require_head_size(size)
    return x.like(shape=(batch, sequence, heads * size))


def _rotary_path(x: Spec, cos: Spec, sin: Spec, **options: Any) -> KernelPath:
    is_decoding = options.get("is_decode_mode", False)
    rows = {"several sequences": x.shape[1] > 1, "two tiles of heads": x.shape[2] > TILE_SIZE} if is_decoding else {}
    return {"head of one tile": x.shape[3] == TILE_SIZE, **rows, **head_path(x)}


@declares("ttnn.experimental.rotary_embedding_hf", path=_rotary_path)
def rotary_embedding_hf(
    x: Spec, cos: Spec, sin: Spec, *, is_decode_mode: bool = False, compute_kernel_config: TtnnObject | None = None
) -> Spec:
    """`x * cos + rotate_half(x) * sin`, for x [1, heads, sequence, size], or when decoding [1, tokens, heads, size]."""
    require_tiles(x, cos, sin)
    require_dtype((BFLOAT16,), x, cos, sin)
    refuse_unless(
        all(y.memory.is_interleaved != is_decode_mode for y in (x, cos, sin)), "takes shards in decode mode only"
    )
    refuse_unless(x.rank == 4 and x.shape[0] == 1, "takes one sequence")
    positions = (x.shape[1], 1) if is_decode_mode else (1, x.shape[2])
    refuse_unless(cos.shape == sin.shape == (1, *positions, x.shape[3]), "needs tables with one row for each position")
    refuse_unless(x.shape[3] == TILE_SIZE or x.shape[3] % (2 * TILE_SIZE) == 0, "needs heads of 32 or a multiple of 64")
    return x.like()


def _pairs_path(x: Spec, cos: Spec, *others: Spec, **options: Any) -> KernelPath:
    return {"tables for each head": cos.shape[1] > 1, "part of a tile": x.shape[3] % TILE_SIZE > 0, **head_path(x)}


def _pairs_fill(x: Spec, *others: Spec, **options: Any) -> dict[int | str, float]:
    """The product with the matrix reads whole rows of a tile."""
    return {0: 0} if x.shape[3] % TILE_SIZE else {}


@declares("ttnn.experimental.rotary_embedding_llama", path=_pairs_path, needs_fill=_pairs_fill)
def rotary_embedding_llama(
    x: Spec, cos: Spec, sin: Spec, matrix: Spec, *, compute_kernel_config: TtnnObject | None = None
) -> Spec:
    """`x * cos + (x @ matrix) * sin`, for x [1, heads, sequence, size]. The matrix applies to each 32 columns."""
    require_tiles(x, cos, sin, matrix)
    require_dtype((BFLOAT16,), x, cos, sin, matrix)
    require_interleaved(x, cos, sin, matrix)
    refuse_unless(x.rank == 4 and x.shape[0] == 1, "takes one sequence")
    fits = cos.shape == sin.shape and cos.shape in (x.shape, (1, 1, *x.shape[2:]))
    refuse_unless(fits, "needs tables with one row for each position")
    refuse_unless(matrix.shape == (1, 1, TILE_SIZE, TILE_SIZE), "needs a matrix of one tile")
    refuse_unless(tiles_of(x.shape[3]) <= 2 * FLOAT32_DESTINATION_TILES, "takes heads of at most 256")
    return x.like()
