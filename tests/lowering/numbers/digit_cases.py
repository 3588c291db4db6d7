"""Coordinates, angles and indices from floats. The emulator and the simulator both run them against PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import nn, rand, randn, tensor

from tests.lowering.harness import Net
from tests.lowering.kernel_cases import Case


def timesteps():
    def embed(m, t):
        angles = t[:, None] * m.frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)

    return Net(embed, frequencies=torch.exp(-math.log(1e4) * torch.arange(64) / 64)), tensor([998.39, 761.0, 501.0])


def overlap(boxes, labels):
    """Each class is moved to a place of its own, as before a batched non-maximum suppression."""
    moved = boxes + labels[:, None] * 4096.0
    low, high = moved[:, :2], moved[:, 2:]
    sides = torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)
    both, area = sides.clamp(min=0).prod(-1), (high - low).prod(-1)
    return both / (area[:, None] + area - both)


def boxes():
    return tensor([[10.0, 12, 90, 80], [14, 10, 96, 84], [11, 13, 50, 60]]), tensor([17, 17, 3])


def detected(m, x, labels):
    return overlap(m.head(x) + tensor([10.0, 12, 90, 80]), labels)


def placed(m, x):
    return (m.head(x) / 40 + m.cells).round().long()


def lengths(*counts):
    return (torch.arange(1000) < tensor(counts)[:, None]).float()


def projected(points, camera):
    seen = points @ camera.T
    return (seen[:, :2] / seen[:, 2:]).round().long()


def camera():
    return tensor([[1201.3, 0, 640.7], [0, 1199.1, 361.9], [0, 0, 1]])


def interpolated(m, x):
    below = x.floor()
    return (below + 1 - x) * m.table[below.long()] + (x - below) * m.table[below.long() + 1]


def warped(m, x):
    return F.grid_sample(x, m.grid + m.flow(x).permute(0, 2, 3, 1) / 300, align_corners=True)


def warping():
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, 3, 300], align_corners=True)
    return Net(warped, grid=grid, flow=nn.Conv2d(2, 2, 1)), randn(1, 2, 3, 300)


def peaks(m, x):
    heat = m.head(x).sigmoid()
    return (heat * (F.max_pool2d(heat, 3, 1, 1) == heat) * 4).ceil().gt(0).any(-1).any(-1)


def rotary(m, positions):
    return (m.frequencies[None, :, None] @ positions[:, None].float()).cos()


CASES = {
    "timesteps": Case(timesteps),
    "sampled pixels": Case(
        lambda: (
            lambda x, at: F.grid_sample(x, at, align_corners=False),
            randn(1, 4, 100, 134),
            rand(1, 9, 4, 2) * 2 - 1,
        )
    ),
    "boxes with offsets": Case(lambda: (overlap, *boxes())),
    "computed boxes with offsets": Case(lambda: (Net(detected, head=nn.Linear(32, 4)), randn(3, 32) * 9, boxes()[1])),
    "a layer's result on a grid": Case(
        lambda: (Net(placed, head=nn.Linear(32, 4), cells=tensor([7.4, 61.4, 131.4, 201.4])), randn(9, 32)), bound=0
    ),
    "an offset that cancels behind a layer": Case(
        lambda: (Net(lambda m, x: (m.layer(x) + 999).abs() - 999, layer=nn.Conv1d(8, 4, 3)), randn(1, 8, 9))
    ),
    "last token of a float mask": Case(lambda: (lambda mask: mask.sum(1).long() - 1, lengths(777, 333)), bound=0),
    "positions of a float mask": Case(lambda: (lambda mask: mask.cumsum(1).long(), lengths(777, 333)), bound=0),
    "sums of long numbers": Case(
        lambda: (lambda x: [x.sum(axis).long() for axis in range(3)], torch.randint(2**17, (3, 5, 40)).float()), bound=0
    ),
    "projected points": Case(lambda: (projected, rand(20, 3) + 1, camera()), bound=0),
    "fourier features": Case(
        lambda: (Net(lambda m, x: (m.mix(x) * 300).sin(), mix=nn.Linear(3, 40)), rand(2, 5, 3) * 4)
    ),
    "rotary angles by a product": Case(lambda: (Net(rotary, frequencies=rand(16)), tensor([[3001, 70001]]))),
    "weights between neighbours": Case(lambda: (Net(interpolated, table=randn(1002)), rand(40) * 1000)),
    "buckets": Case(
        lambda: (lambda x, edges: torch.bucketize(x * 3, edges), rand(30) * 300, torch.arange(900.0)), bound=0
    ),
    "a threshold": Case(lambda: (lambda t: t * 2 < 1001, tensor([500.4, 500.6, 501.0])), bound=0),
    "the nearest of close numbers": Case(
        lambda: (lambda x: (x - 700).abs().argmin(), tensor([701.5, 700.9, 698.0])), bound=0
    ),
    "a grid and a computed flow": Case(warping),
    "peaks equal their maximum": Case(lambda: (Net(peaks, head=nn.Conv2d(4, 8, 1)), randn(1, 4, 6, 6)), bound=0),
    "times since the first": Case(lambda: (lambda t: t[1:] - t[:1], 86400 + rand(9) * 50)),
    "a norm of large numbers": Case(lambda: (nn.LayerNorm(64), 1000 + randn(3, 64))),
}
