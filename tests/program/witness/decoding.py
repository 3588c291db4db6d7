import torch.nn.functional as F

from tests.program.witness.attention import CONFIG, rotated
from tests.program.witness.rows import T, row
from tico.program.specs import DRAM, INT32, ROW_MAJOR, Memory, TtnnObject

CACHE, POSITION = T((1, 3, 128, 64)), T((1,), INT32, ROW_MAJOR, low=40, high=60)
Q, ROWS_OF_K, TABLE = (T((1, 1, heads, 64), memory=Memory.SHARDED) for heads in (9, 3, 1))


def split(x, num_heads, num_kv_heads, **_):
    return [part.view(1, 1, -1, 64) for part in x.split([64 * n for n in (num_heads, num_kv_heads, num_kv_heads)], -1)]


def updated(cache, new, update_idxs_tensor):
    return cache.index_copy(2, update_idxs_tensor, new.transpose(1, 2))


def attended(q, k, v, cur_pos_tensor, scale, **_):
    k, v = (x[:, :, : cur_pos_tensor + 1] for x in (k, v))
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, scale=scale, enable_gqa=True).transpose(1, 2)


SHARDED = TtnnObject("ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG")
ATTENDING = dict(cur_pos_tensor=POSITION, scale=0.2, memory_config=DRAM, **CONFIG)
ROWS = [
    row(
        "nlp_create_qkv_heads_decode",
        T((1, 1, 1, 960)),
        num_heads=9,
        num_kv_heads=3,
        memory_config=SHARDED,
        reference=split,
    ),
    row("rotary_embedding_hf", Q, TABLE, TABLE, is_decode_mode=True, reference=rotated, **CONFIG),
    row("paged_update_cache", CACHE, ROWS_OF_K, update_idxs_tensor=POSITION, reference=updated),
    row("scaled_dot_product_attention_decode", Q, CACHE, CACHE, reference=attended, **ATTENDING),
    row("scaled_dot_product_attention_decode", Q, CACHE, CACHE, **ATTENDING),
]
