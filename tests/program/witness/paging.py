import torch
import torch.nn.functional as F

from tests.program.witness.attention import CONFIG, rotated
from tests.program.witness.decoding import SHARDED
from tests.program.witness.rows import T, row
from tico.program.specs import DRAM, INT32, ROW_MAJOR, Memory, TtnnObject

CACHE = T((33, 2, 32, 64))
TABLES, TABLE, SHORT_TABLE = (T(shape, INT32, ROW_MAJOR, high=32, distinct=True) for shape in ((4, 8), (1, 8), (1, 2)))
POSITIONS, START = T((4,), INT32, ROW_MAJOR, low=0, high=255), T((1,), INT32, ROW_MAJOR, low=128, high=128)
Q, ROWS_OF_K, ANGLES = (T((1, 4, heads, 64), memory=Memory.SHARDED) for heads in (6, 2, 1))


def chunks(queries, keys):
    grid = TtnnObject("device.compute_with_storage_grid_size")()
    sizes = dict(q_chunk_size=queries, k_chunk_size=keys, exp_approx_mode=False)
    return dict(program_config=TtnnObject("ttnn.SDPAProgramConfig")(compute_with_storage_grid_size=grid, **sizes))


def in_order(cache, pages):
    return torch.cat([cache[page] for page in pages], 1)[None]


def split(x, num_heads, num_kv_heads, **_):
    return x.view(1, 4, -1, 64).split([num_heads, num_kv_heads, num_kv_heads], 2)


def updated(cache, new, update_idxs_tensor, page_table):
    cache, places = cache.clone(), update_idxs_tensor
    cache[page_table[range(4), places // 32], :, places % 32] = new[0]
    return cache


def filled(cache, new, table, batch_idx):
    cache = cache.clone()
    cache[table[0, 0]], cache[table[0, 1]] = new[0].split(32, 1)
    return cache


def attended(q, k, v, pages, start, scale, attention_sink=None, sliding_window_size=None, **_):
    """For q [1, heads, tokens, size]. The sink is a key of zeros with no value, whose score the mask gives."""
    k, v = (F.pad(in_order(x, pages), (0, 0, 0, 1)) for x in (k, v))
    seen = torch.ones(q.shape[2], k.shape[2]).tril(start).triu(start + 1 - (sliding_window_size or 999))
    mask = seen.log().repeat(q.shape[1], 1, 1)
    mask[..., -1] = -torch.inf if attention_sink is None else attention_sink.reshape(q.shape[1], -1)[:, :1] * scale
    return F.scaled_dot_product_attention(q, k, v, mask.to(q.dtype), scale=scale, enable_gqa=True)


def decoded(q, k, v, page_table_tensor, cur_pos_tensor, **options):
    rows = zip(q[0], page_table_tensor, cur_pos_tensor.tolist())
    return torch.cat([attended(x[None, :, None], k, v, *place, **options)[:, :, 0] for x, *place in rows])[None]


def biased(q, k, v, page_table_tensor, attn_mask, **_):
    k, v = (torch.cat([in_order(x, pages) for pages in page_table_tensor]) for x in (k, v))
    q, mask = q.permute(1, 2, 0, 3), attn_mask.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=1.0, enable_gqa=True).permute(2, 0, 1, 3)


def prefilled(q, k, v, table, chunk_start_idx_tensor, **options):
    return attended(q, k, v, table[0], int(chunk_start_idx_tensor), **options)


DECODING = dict(page_table_tensor=TABLES, cur_pos_tensor=POSITIONS, scale=0.2, memory_config=DRAM, reference=decoded)
BIASED = dict(page_table_tensor=TABLES, is_causal=False, attn_mask=T((4, 1, 6, 256), low=-8, high=8), scale=1.0)
BIASED |= dict(memory_config=DRAM, reference=biased)
PREFILL = dict(chunk_start_idx_tensor=START, scale=0.25, reference=prefilled)
ROWS = [
    row(
        "nlp_create_qkv_heads_decode",
        T((1, 1, 4, 640)),
        num_heads=6,
        num_kv_heads=2,
        memory_config=SHARDED,
        reference=split,
    ),
    row("rotary_embedding_hf", Q, ANGLES, ANGLES, is_decode_mode=True, reference=rotated, **CONFIG),
    row("paged_update_cache", CACHE, ROWS_OF_K, update_idxs_tensor=POSITIONS, page_table=TABLES, reference=updated),
    row("paged_fill_cache", CACHE, T((1, 2, 64, 64)), SHORT_TABLE, batch_idx=0, reference=filled),
    row("paged_scaled_dot_product_attention_decode", Q, CACHE, CACHE, **BIASED, **chunks(32, 128), **CONFIG),
    *(
        row(
            "paged_scaled_dot_product_attention_decode",
            Q,
            CACHE,
            CACHE,
            **DECODING,
            **chunks(32, 128),
            **CONFIG,
            **more,
        )
        for more in ({}, dict(sliding_window_size=40, attention_sink=T((6, 32), low=0, high=20)))
    ),
    *(
        row(
            "chunked_scaled_dot_product_attention",
            T((1, 6, 64, 64)),
            CACHE,
            CACHE,
            TABLE,
            **PREFILL,
            **chunks(64, 64),
            **CONFIG,
            **more,
        )
        for more in ({}, dict(sliding_window_size=40, attention_sink=T((1, 6, 1, 1), low=0, high=20)))
    ),
]
