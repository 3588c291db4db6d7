"""Small modules for the tests of devices."""

import torch
from torch import nn

import tico

X = torch.linspace(-1, 1, 24).reshape(3, 8)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.first(x).sin()
        return self.second(hidden)


def two_layers():
    """Two calls, since the activation is fused into the first."""
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3, 8))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


def converted(module, *args):
    return tico.convert(module.eval(), args or (X,))
