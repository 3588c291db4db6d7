"""Kinds of model that have tripped other exporters. Structure, shape, dtype and value all have to be PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Function, assert_exports


def floats(*shape):
    return torch.randn(shape)


def signed():
    return torch.tensor([7, -7, 7, -7]), torch.tensor([2, 2, -2, -2])


def spread_norm():
    norm = nn.BatchNorm1d(4)
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(vector, 0.5, 2)
    return norm


def blind_rows():
    return *floats(3, 1, 2, 4, 8), torch.tensor([[False], [True], [False], [True]]).expand(4, 4)


CASES = {
    "outputs repeat and include an input": lambda: (lambda a: (a, b := a.cos(), b), floats(3)),
    "python arguments": lambda: (lambda a, on, n: a * n if on else a, floats(3), True, 3),
    "strided weight": lambda: (Function(lambda m, a: a @ m.w, w=floats(30, 40)[3:, ::2].t()), floats(2, 20)),
    "channels-last weight": lambda: (nn.Conv2d(4, 6, (3, 2)).to(memory_format=torch.channels_last), floats(1, 4, 5, 5)),
    "negative indices": lambda: (lambda a, i: (a[i], a[:, -3], a[-1]), floats(5, 4), torch.tensor([-5, -1, 3])),
    "slices past the ends": lambda: (lambda a: (a[-99:, 1::4], a[3:1], a[:, 2:999]), floats(4, 9)),
    "empty parts": lambda: (lambda a, b: torch.cat([a, b, torch.empty(0)], -1), floats(2, 0), floats(2, 3)),
    "repeat and expand": lambda: (lambda a: (a.repeat(2, 3, 1), a.expand(2, -1, 5)), floats(4, 1)),
    "rank 0": lambda: (lambda a, b: (2 - a.sum(), b.exp(), b.softmax(0)), floats(2, 2), floats()),
    "rank 8": lambda: (lambda a: a.permute(7, 0, 6, 1, 5, 2, 4, 3) + a[0, 0, 0].sum(), floats(*[2] * 8)),
    "padding in front, and cropping": lambda: (lambda a: F.pad(a, (2, -1, -1, 3), value=1.5), floats(4, 4)),
    "integers with float scalars": lambda: (lambda a, b: (a * 0.5, a / b, a > 6.5), *signed()),
    "both integer divisions": lambda: (
        lambda a, b: (a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)),
        *signed(),
    ),
    "wide integers": lambda: (lambda a: (a * 3 - 1, a.sum()), torch.tensor([2**53 + 1, -(2**35)])),
    "casts truncate": lambda: (lambda a: a.long().float(), torch.tensor([1.7, -1.7, 0.4])),
    "alpha": lambda: (lambda a, b: (a.add(b, alpha=2.5), a.sub(b, alpha=-2), torch.rsub(a, b, alpha=3)), *floats(2, 4)),
    "both gelus": lambda: (lambda a: (F.gelu(a), F.gelu(a, approximate="tanh")), torch.linspace(-3, 3, 41)),
    "average pools": lambda: (
        lambda a: [F.avg_pool2d(a, 3, 2, 1, ceil, count) for ceil in (False, True) for count in (False, True)],
        floats(1, 2, 6, 7),
    ),
    "max pool of negatives": lambda: (nn.MaxPool2d(3, 2, 1, dilation=2, ceil_mode=True), -floats(1, 2, 8, 9).abs()),
    "same padding, even kernel": lambda: (nn.Conv2d(2, 2, (2, 4), padding="same"), floats(1, 2, 5, 6)),
    "output padding": lambda: (nn.ConvTranspose2d(2, 3, 3, 3, (0, 2), (2, 1)), floats(1, 2, 3, 4)),
    "batch norm on a square sequence": lambda: (spread_norm(), floats(3, 4, 4)),
    "rms norm's epsilon": lambda: (nn.RMSNorm(8, eps=0.1), floats(2, 8) / 10),
    "where with inf": lambda: (lambda a: torch.where(a[:, :1] > 0, a, -torch.inf), floats(6, 3)),
    "attention with blind rows": lambda: (F.scaled_dot_product_attention, *blind_rows()),
    "softmax of large values": lambda: (lambda a: a.softmax(0), floats(4, 3) + torch.tensor([300.0, -300.0, 0.0])),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_edge(name):
    assert_exports(*CASES[name]())
