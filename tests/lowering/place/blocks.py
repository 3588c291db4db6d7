"""Transformer layers and residual blocks, in the variants that real models have."""

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    """BERT's with `norm_first=False` and a mask, ViT's as it is, Llama's with `gated` and `causal`."""

    def __init__(self, heads, size, inner, norm_first=True, causal=False, gated=False):
        super().__init__()
        width = heads * size
        self.heads, self.norm_first, self.causal = heads, norm_first, causal
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=not gated) for _ in range(4))
        self.up, self.down = nn.Linear(width, inner, bias=not gated), nn.Linear(inner, width, bias=not gated)
        self.gate = nn.Linear(width, inner, bias=False) if gated else None
        self.norms = nn.ModuleList((nn.RMSNorm if gated else nn.LayerNorm)(width, 1e-5) for _ in range(2))

    def attend(self, x, keep):
        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mask = None if keep is None else keep[:, None, None]
        return self.out(F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal).transpose(1, 2).flatten(2))

    def feed_forward(self, x, keep):
        return self.down(F.silu(self.gate(x)) * self.up(x) if self.gate else F.gelu(self.up(x)))

    def forward(self, x, keep=None):
        for part, norm in zip((self.attend, self.feed_forward), self.norms):
            x = x + part(norm(x), keep) if self.norm_first else norm(x + part(x, keep))
        return x


class Stack(nn.Module):
    def __init__(self, count, *sizes, **options):
        super().__init__()
        self.layers = nn.ModuleList(Layer(*sizes, **options) for _ in range(count))
        self.eval()

    def forward(self, x, keep=None):
        for layer in self.layers:
            x = layer(x, keep)
        return x


class Bottleneck(nn.Module):
    def __init__(self, channels, inner, stride=1):
        super().__init__()
        convolutions = (
            nn.Conv2d(channels, inner, 1),
            nn.Conv2d(inner, inner, 3, stride, 1),
            nn.Conv2d(inner, channels, 1),
        )
        self.body = nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU(), convolutions[2])
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(channels, channels, 1, stride)
        self.eval()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def random_block(pick):
    """A description, the module, and the shape and dtype of each input."""
    batch = pick.choice([1, 1, 2, 3, 8, 16, 32])
    if pick.random() < 0.25:
        channels, side = pick.choice([(64, 56), (256, 56), (96, 40), (512, 28), (1024, 14), (320, 17), (2048, 7)])
        sizes = channels, channels // pick.choice([2, 4]), pick.choice([1, 1, 2])
        return (
            f"Bottleneck{sizes} on {batch} x {side}",
            Bottleneck(*sizes),
            [((batch, channels, side, side), torch.float32)],
        )
    heads, size = pick.choice([(4, 64), (12, 32), (6, 64), (9, 64), (12, 64), (16, 64), (8, 128), (5, 96), (16, 80)])
    inner = heads * size * pick.choice([2, 4, 4]) + pick.choice([0, 0, 0, 32, 100])
    length = pick.choice([n for n in (1, 20, 50, 77, 128, 197, 257, 384, 512, 1024, 1500) if n * batch <= 8192])
    kind = pick.choice(["bert", "bert", "vit", "gpt", "llama"])
    options = {"norm_first": kind != "bert", "causal": kind in ("gpt", "llama"), "gated": kind == "llama"}
    inputs = [((batch, length, heads * size), torch.float32)] + [((batch, length), torch.bool)] * (kind == "bert")
    return f"{kind}{heads, size, inner} on {batch} x {length}", Stack(2, heads, size, inner, **options), inputs
