"""Models with `flex_attention`. Each function gives the module, its calls, and perhaps its dynamic shapes."""

import math

import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention

from tests.support import Function


def _calls(heads=2, key_heads=2, length=40):
    return [tuple(torch.randn(2, count, length, 32) for count in (heads, key_heads, key_heads))]


def _causal(batch, head, query, key):
    return query >= key


def _blocks(function, length=40, batch=None):
    return create_block_mask(function, batch, None, length, length, device="cpu")


def plain():
    return Function(lambda q, k, v: flex_attention(q, k, v, scale=0.3)), _calls()


def causal_with_shared_keys():
    blocks = _blocks(_causal)
    return Function(lambda q, k, v: flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)), _calls(4, 2)


def alibi_in_a_window():
    def forward(m, q, k, v):
        def bias(score, batch, head, query, key):
            return torch.where(key != 3, score + m.slopes[head] * (key - query), -math.inf)

        return flex_attention(q, k, v, bias, _blocks(and_masks(_causal, lambda b, h, i, j: i - j < 8)))

    return Function(forward, slopes=torch.tensor([0.5, 0.125])), _calls()


def documents():
    """The mask is an input, and hides whole rows."""

    def forward(q, k, v, ids):
        blocks = _blocks(lambda b, h, i, j: (ids[b][i] == ids[b, j]) & (ids[b, i] > 0), batch=2)
        return flex_attention(q, k, v, block_mask=blocks)

    return Function(forward), [(*_calls()[0], torch.randint(3, (2, 40))) for _ in range(2)]


def soft_cap():
    """It changes the score by more than a sum, and the first query sees nothing."""

    def forward(q, k, v):
        return flex_attention(q, k, v, lambda s, *_: 2 * (s / 2).tanh(), _blocks(lambda b, h, i, j: i > j))

    return Function(forward), _calls()


def log_sum_exp():
    return Function(
        lambda q, k, v: flex_attention(q, k, v, return_aux=AuxRequest(lse=True))[1].lse + q[..., 0]
    ), _calls()


def dynamic_length():
    def forward(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs().to(s.dtype) / 4)

    return Function(forward), _calls() + _calls(length=7), {"args": ({2: Dim.AUTO},) * 3}


CASES = {
    case.__name__: case
    for case in (plain, causal_with_shared_keys, alibi_in_a_window, documents, soft_cap, log_sum_exp, dynamic_length)
}
