"""Random windows and moves, on a chip whose L1 is said to be so small that little tensors have to be split."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.lowering.harness import Net, calls
from tico.lowering.rules.moves import indexing
from tico.lowering.rules.spatial import conv
from tico.program import sharding
from tico.program.calls import movement


def random_convolution(rng):
    channels, kernel = rng.choice((2, 6)), (rng.choice((1, 3, 4)), rng.choice((2, 3)))
    gap = rng.choice((1, 1, 2, 30))
    options = {"stride": rng.choice((1, 2, 3)), "dilation": gap, "padding": [size // 2 * gap for size in kernel]}
    layer = nn.Conv2d(channels, channels, kernel, groups=rng.choice((1, 2, channels)), **options)
    shape = rng.choice([(1, channels, 700, 45), (37, channels, 20, 21), (3, channels, 300, 40)])
    return nn.Sequential(layer, nn.GELU()), torch.randn(shape)


def random_pool(rng):
    kernel = [rng.choice((2, 5, 11, 24, 300)) for _ in range(2)]
    options = {"stride": [rng.choice((1, 3, n)) for n in kernel], "padding": [n // 2 for n in kernel]}
    options["ceil_mode"] = rng.random() < 0.5
    pool = rng.choice((nn.MaxPool2d(kernel, **options), nn.AvgPool2d(kernel, count_include_pad=False, **options)))
    return pool, torch.randn(2, 3, rng.randrange(1, 30), rng.randrange(1, 30)) + 1


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_in_parts(seed, monkeypatch):
    monkeypatch.setattr(sharding, "BUDGET", 110_000)
    monkeypatch.setattr(conv, "_MOST_UNROLLED_BYTES", 1 << 21)
    torch.manual_seed(seed)
    assert calls(*random_convolution(random.Random(seed)), precision="fp32")


@pytest.mark.parametrize("seed", range(12))
def test_a_wide_pool_takes_few_calls(seed):
    torch.manual_seed(seed)
    found = calls(*random_pool(random.Random(seed)), precision=("fp32", "bf16")[seed % 3 == 0])
    assert Counter(found).total() < 70


def test_a_pool_on_fewer_images(monkeypatch):
    monkeypatch.setattr(sharding, "BUDGET", sharding.POOL_BUFFERS + 20_000)
    assert calls(nn.MaxPool2d(3, 2, 1), torch.randn(301, 2, 12, 12))["max_pool2d"] > 1


MOVES = {
    "shift": lambda x: x[..., 1:] - x[..., :-1],
    "stride": lambda x: x[..., 1::3],
    "every other row": lambda x: x[::2],
    "roll": lambda x: x.roll(7, -1),
    "pad": lambda x: F.pad(x, (200, 201), value=1.5),
    "join": lambda x: torch.cat([x, -x]),
    "interleave": lambda x: torch.stack([x, -x], -1).flatten(-2).T,
    "repeat": lambda x: x.repeat(2, 2),
    "expand": lambda x: x[:, None].expand(-1, 3, -1).transpose(0, 1).flip(0),
    "frames": lambda x: x[:, :4800].reshape(-1, 160).T.flatten()[3:],
    "lookup": lambda x: x[:, :9].T[(x[0] > 0).long() * 5],
}


@pytest.mark.parametrize("shape", [(1, 4999), (3, 6400)], ids=str)
@pytest.mark.parametrize("name", MOVES)
def test_a_move_of_long_rows(name, shape, monkeypatch):
    monkeypatch.setattr(movement, "_ROWS_IN_L1_BYTES", 1 << 15)
    monkeypatch.setattr(indexing, "_LONGEST_INDEX_ROW", 1 << 11)
    move = MOVES[name]
    assert calls(Net(lambda m, x: (move(x), move(x * 2) + 1)), torch.randn(shape), precision="fp32")
