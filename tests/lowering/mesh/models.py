"""Small models for a mesh."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """Masked attention with `key_heads` shared key heads, and a gated MLP."""

    def __init__(self, heads=4, key_heads=2, width=72):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, count * 32) for count in (heads, key_heads, key_heads))
        self.out, self.norm = nn.Linear(heads * 32, width), nn.LayerNorm(width)
        self.gate, self.up, self.down = nn.Linear(width, 128), nn.Linear(width, 128), nn.Linear(128, width)

    def forward(self, x, mask):
        q, k, v = (layer(x).unflatten(-1, (-1, 32)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        heads = F.scaled_dot_product_attention(q, k, v, mask[:, None, None], enable_gqa=True)
        x = self.norm(self.out(heads.transpose(1, 2).flatten(2)))
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def get_example_inputs(self):
        return torch.randn(3, 10, self.q.in_features), torch.arange(10) < torch.tensor([[10], [4], [7]])


class PackedAttention(nn.Module):
    """One projection for Q, K and V, and attention spelled out."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, 32)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


def mlp(inner=128):
    return nn.Sequential(nn.Linear(32, inner), nn.GELU(), nn.Linear(inner, 32), nn.ReLU()).eval()


def convnet():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(784, 10)
    return nn.Sequential(*layers).eval()
