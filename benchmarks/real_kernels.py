"""How far is the emulator from real kernels? Runs a transformer layer and a residual block on both.

    python -m benchmarks.real_kernels       # with a card, or with TT_METAL_SIMULATOR set

Each figure is the relative L2 distance between two results.
"""

from __future__ import annotations

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tico
from tico.ir import ops
from tico.lowering.registry import RULES


class TransformerLayer(nn.Module):
    """As in BERT."""

    def __init__(self, width: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        x = self.first_norm(x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.down(F.gelu(self.up(x))))


class ResidualBlock(nn.Module):
    """As in ResNet-18, with its batch norms folded."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.branch = nn.Sequential(first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.branch(x))


def distance(actual: Tensor, expected: Tensor) -> str:
    return f"{(actual - expected).norm() / expected.norm():.4f}"


def compare(module: nn.Module, x: Tensor) -> list[str]:
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.kaiming_normal_(parameter, nonlinearity="linear")  # or the skip connection would hide the rest
    model, results = tico.convert(module.eval(), (x,)), {}
    for device in ("emulator", "ttnn"):
        with tico.load(model, device=device, fallback=False) as session:
            results[device] = session(x)
    expected = module(x).detach()
    emulated, real = results.values()
    return [distance(emulated, expected), distance(real, expected), distance(real, emulated)]


def main() -> None:
    if os.environ.get("TT_METAL_SIMULATOR"):
        RULES[ops.ATTENTION] = []  # no simulator runs the fused kernel, so both devices get matmul, softmax, matmul
    torch.manual_seed(0)
    print("| Model | Input | Emulator to PyTorch | Kernels to PyTorch | Kernels to emulator |\n|---|---|---|---|---|")
    for module, shape in ((TransformerLayer(), (1, 64, 128)), (ResidualBlock(), (1, 32, 14, 14))):
        cells = [type(module).__name__, "x".join(map(str, shape)), *compare(module, torch.randn(shape))]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
