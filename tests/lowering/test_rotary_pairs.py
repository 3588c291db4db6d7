"""The rotary embedding of neighbours, in the ways that models write it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.lowering.harness import Net, calls

ROTARY = "rotary_embedding_llama"


def turns(*shape):
    return torch.polar(torch.ones(shape), 3 * torch.randn(shape))


def as_complex(x, turn):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn).flatten(-2)


def by_strides(x, turn):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * turn.real - odd * turn.imag, odd * turn.real + even * turn.imag], -1).flatten(-2)


@pytest.mark.parametrize(
    ("rotate", "shape", "table"),
    [
        (as_complex, (1, 2, 6, 8), (6, 4)),
        (as_complex, (2, 3, 5, 160), (2, 3, 5, 80)),
        (by_strides, (3, 5, 64), (5, 32)),
    ],
)
def test_it_is_one_call(rotate, shape, table):
    found = calls(Net(lambda m, x: rotate(x, m.turn), turn=turns(*table)), torch.randn(shape))
    assert found.pop(ROTARY) == 1
    assert set(found) <= {"fill_implicit_tile_padding"}


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_table_that_is_an_input(precision):
    module = Net(lambda m, x, table: as_complex(x, torch.view_as_complex(table)))
    found = calls(module, torch.randn(2, 5, 3, 32), torch.randn(2, 5, 1, 16, 2), precision=precision)
    assert found.get(ROTARY, 0) == (precision == "bf16")


def test_a_product_with_the_parts_swapped_is_no_rotation():
    module = Net(lambda m, x: by_strides(x, m.turn) + by_strides(x[..., 1:-1], m.turn[:, 1:]).sum(), turn=turns(5, 16))
    assert calls(module, torch.randn(5, 32) + 1)[ROTARY] == 2

    def swapped(m, x):
        return torch.view_as_real(torch.complex(x[..., 1::2], x[..., ::2]) * m.turn)

    assert ROTARY not in calls(Net(swapped, turn=turns(5, 16)), torch.randn(5, 32))


def test_attention_with_angles_from_positions():
    def forward(m, x, positions):
        angles = positions[..., None].float() * m.frequencies
        turn = torch.polar(torch.ones_like(angles), angles)[:, :, None] * 1.0
        q, k, v = (layer(x).unflatten(-1, (2, 64)) for layer in (m.q, m.k, m.v))
        heads = (y.transpose(1, 2) for y in (as_complex(q, turn), as_complex(k, turn), v))
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)

    module = Net(forward, frequencies=0.8 ** torch.arange(32.0), **{name: nn.Linear(48, 128) for name in "qkv"})
    found = calls(module, torch.randn(1, 9, 48), torch.arange(1000, 1009)[None])
    assert (found[ROTARY], found["linear"], found["sin"], found["cos"]) == (2, 1, 1, 1)
    assert not {"permute", "slice", "concat", "embedding", "gather"} & set(found)
