import torch.nn.functional as F

from tests.program.witness.rows import T, row
from tico.program.specs import compute_config

CONFIG = {"compute_kernel_config": compute_config("HiFi3")}
Q, KV = T((2, 4, 50, 32)), T((2, 2, 50, 32))


def attended(q, k, v, attn_mask=None, is_causal=True, scale=None, **_):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, scale=scale)


def rotated(x, cos, sin, **_):
    real, imaginary = x.chunk(2, -1)
    return x * cos + F.pad(-imaginary, (0, real.shape[-1])) * sin + F.pad(real, (real.shape[-1], 0)) * sin


def rotated_by_matrix(x, cos, sin, matrix, **_):
    tiles = F.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return x * cos + (tiles @ matrix[0, 0]).flatten(-2)[..., : x.shape[-1]] * sin


ROWS = [
    *(
        row(
            "rotary_embedding_llama",
            T((1, 3, 50, n)),
            *[T((1, heads, 50, n))] * 2,
            T((1, 1, 32, 32)),
            reference=rotated_by_matrix,
            **CONFIG,
        )
        for heads, n in ((1, 64), (3, 40))
    ),
    *(
        row("rotary_embedding_hf", T((1, 3, 50, n)), T((1, 1, 50, n)), T((1, 1, 50, n)), reference=rotated, **CONFIG)
        for n in (32, 64)
    ),
    row("scaled_dot_product_attention", Q, KV, KV, is_causal=True, reference=attended, **CONFIG),
    row(
        "scaled_dot_product_attention",
        Q,
        Q,
        Q,
        attn_mask=T((2, 1, 50, 50)),
        is_causal=False,
        scale=0.25,
        reference=attended,
        **CONFIG,
    ),
    row(
        "scaled_dot_product_attention",
        Q,
        KV,
        KV,
        attn_mask=T((1, 1, 50, 50)),
        attention_sink=T((1, 4, 1, 1), low=10, high=20),
        is_causal=False,
        scale=0.25,
        **CONFIG,
    ),
    row("split_query_key_value_and_split_heads", T((2, 50, 192)), num_heads=2, transpose_key=False),
    row("split_query_key_value_and_split_heads", T((1, 64, 256)), num_heads=4, num_kv_heads=2, transpose_key=True),
    row("concatenate_heads", Q),
]
