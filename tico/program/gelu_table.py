"""What `specs.GELU_FROM_TABLE` computes. Lowering weighs its error, and the emulator makes it."""

import math

import torch
from torch import Tensor

_PIECES = [
    (0.5, 0.1928, -0.0001),
    (1.0, 0.4939, -0.1604),
    (1.5, 0.6188, -0.2796),
    (2.0, 0.6099, -0.2635),
    (3.0, 0.5402, -0.1194),
    (math.inf, 0.5, 0.0),
]
"""Where each ends, its slope and its offset, as ttnn's kernel has them."""


def gelu_from_table(x: Tensor) -> Tensor:
    """Half of `x`, and a straight line in its size."""
    ends, slopes, offsets = torch.tensor(_PIECES, device="cpu").T
    size = x.abs()
    piece = torch.bucketize(size, ends[:-1].contiguous(), right=True)
    return size.mul_(slopes[piece]).add_(offsets[piece]).add_(x, alpha=0.5)
