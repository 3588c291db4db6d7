"""Write the stored files with quantised weights: `python -m tests.stored.make_quantized`.

A file that exists is never written again. Its weights lie on the steps, so PyTorch's float module is the reference.
"""

from pathlib import Path

import torch
from torch import nn

import tico
from tests.stored.make_features import store


def on_steps(peak):
    layer = nn.Linear(64, 16).eval().requires_grad_(False)
    codes = torch.randint(-abs(peak) + 1, abs(peak), (16, 64)).float()
    codes[:, ::32] = peak
    layer.weight.copy_(codes * 2.0 ** -torch.randint(7, 11, (16, 1)))
    return layer


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, weights, peak, group_size in (("int8_channels", "int8", 127, 0), ("int4_groups", "int4", -8, 32)):
        module = on_steps(peak)
        calls = [((torch.randn(2, 64),), module) for _ in range(2)]
        model = tico.quantize(tico.convert(module, calls[0][0]), weights, group_size=group_size)
        store(Path(__file__).with_name("v2") / f"{name}.circle", model, calls)
