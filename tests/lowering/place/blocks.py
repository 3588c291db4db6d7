"""Transformer layers and residual blocks, in the variants that real models have."""

import torch.nn.functional as F
from torch import nn

_BATCHES = 1, 1, 2, 3, 4, 8, 12, 16, 32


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


class Classifier(nn.Sequential):
    """A small ResNet, whose last layers see an eighth of the image's side."""

    def __init__(self, width, kernel):
        stem = nn.Conv2d(3, width, kernel, 2, kernel // 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        body = nn.Conv2d(width, 4 * width, 1), Bottleneck(4 * width, width), Bottleneck(4 * width, width, 2)
        super().__init__(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))
        self.eval()


def random_block(pick):
    """A description, the module, and what draws the shapes of its inputs. The batch and the length vary."""

    def images(channels, side):
        return lambda: [(pick.choice(_BATCHES), channels, side, side)]

    if pick.random() < 0.1:
        sizes = pick.choice([16, 32, 64]), pick.choice([3, 5, 7])
        return f"Classifier{sizes}", Classifier(*sizes), images(3, pick.choice([56, 96, 150, 224]))
    if pick.random() < 0.2:
        channels, side = pick.choice([(64, 56), (256, 56), (96, 40), (512, 28), (1024, 14), (320, 17), (2048, 7)])
        sizes = channels, channels // pick.choice([2, 4]), pick.choice([1, 1, 2])
        return f"Bottleneck{sizes}", Bottleneck(*sizes), images(channels, side)
    heads, size = pick.choice([(4, 64), (12, 32), (6, 64), (9, 64), (12, 64), (16, 64), (8, 128), (5, 96), (16, 80)])
    inner = heads * size * pick.choice([2, 4, 4]) + pick.choice([0, 0, 0, 32, 100])
    kind = pick.choice(["bert", "bert", "vit", "gpt", "llama"])
    options = {"norm_first": kind != "bert", "causal": kind in ("gpt", "llama"), "gated": kind == "llama"}

    def tokens():
        batch = pick.choice(_BATCHES)
        length = pick.choice([n for n in (1, 20, 50, 77, 128, 197, 257, 384, 512, 1024, 1500) if n * batch <= 8192])
        return [(batch, length, heads * size)] + [(batch, length)] * (kind == "bert")

    return f"{kind}{heads, size, inner}", Stack(2, heads, size, inner, **options), tokens
