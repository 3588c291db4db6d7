"""Estimates of what sharded tensors and sliding windows take of each core's L1.

ttnn picks the exact shards, so these err on the large side. `benchmarks/windows.py` holds them to the mock.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from tico.program.sharding import BLOCK, HEIGHT, shard
from tico.program.specs import TILE_SIZE, Spec
from tico.program.target import SMALLEST, Target

BUDGET = 1_000_000
"""Of a core's 1,360,000 bytes. The rest is for holes between buffers."""
LARGEST_SHARD = 250_000
MOST_TENSORS = 32
"""Every operator goes over those in L1, which in a very wide graph would take quadratic time."""


@lru_cache(4096)
def resident_bytes(spec: Spec, target: Target) -> int:
    """For a tensor whose sharding ttnn picked."""
    rows, channels = math.prod(spec.shape[:-1]), spec.shape[-1]
    itemsize = spec.nbytes // math.prod(spec.padded_shape)
    return itemsize * max(math.prod(shard(rows, channels, scheme, target)) for scheme in (HEIGHT, BLOCK))


@dataclass(frozen=True)
class Window:
    """A convolution or a pool, from `image` to `result`, both NHWC."""

    image: tuple[int, ...]
    result: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    itemsize: int
    target: Target

    @property
    def flat_image(self) -> tuple[int, ...]:
        return (1, 1, math.prod(self.image[:3]), self.image[3])

    @property
    def scheme(self) -> str:
        """Rows alone are split while there are enough to keep a third of the cores busy, and few channels."""
        rows, channels = math.prod(self.result[:3]), max(self.image[3], self.result[3])
        enough_rows = rows * 3 >= math.prod(SMALLEST.grid) * TILE_SIZE
        return HEIGHT if channels <= 2 * TILE_SIZE or (enough_rows and channels <= 512) else BLOCK

    @property
    def is_pointwise(self) -> bool:
        """ttnn runs such a convolution as a matmul, with no halo."""
        return self.kernel == self.stride == (1, 1) and not any(map(any, self.padding))

    def shards(self, scheme: str) -> list[tuple[int, int]]:
        """Of the image and of the result."""
        shards = [shard(math.prod(x[:3]), x[3], scheme, self.target) for x in (self.image, self.result)]
        if scheme == HEIGHT or not self.is_pointwise:
            return shards
        # A matmul pads no channels, so it uses only as many columns of cores as divide both counts.
        tiles = [math.ceil(x[3] / TILE_SIZE) for x in (self.image, self.result)]
        columns = max(n for n in range(1, self.target.planning_grid[1] + 1) if math.gcd(*tiles) % n == 0)
        return [(rows, count // columns * TILE_SIZE) for (rows, _), count in zip(shards, tiles)]

    def tensor_bytes(self, scheme: str) -> int:
        """The input once resharded and once with its halo, and the result."""
        (rows, channels), (result_rows, result_channels) = self.shards(scheme)
        halo = 0
        if not self.is_pointwise:
            height, width = (size + sum(pair) for size, pair in zip(self.image[1:3], self.padding))
            reach = (self.kernel[0] - 1) * self.dilation[0] + 1
            lines = math.ceil(result_rows / self.result[2])
            images = lines // self.result[1] + (self.image[0] > 1)
            halo = min(lines * self.stride[0] + reach * (1 + images), self.image[0] * height) * width
            if self.image[0] * self.result[1] == 1:
                along = result_rows * self.stride[1] + self.kernel[1] * self.dilation[1]
                halo = (reach - 1) * width + min(along, width)
        return self.itemsize * ((rows + halo) * channels + result_rows * result_channels)

    def buffer_bytes(self, scheme: str, block_rows: int) -> int:
        """A convolution's circular buffers, when it computes `block_rows` rows of its result at a time."""
        (_, channels), (_, result_channels) = self.shards(scheme)
        depth = channels * (self.kernel[1] if scheme == HEIGHT else math.prod(self.kernel))
        activations = block_rows * depth * (2 if scheme == HEIGHT else 3)
        weights = channels * math.prod(self.kernel) * result_channels * (2 if self.is_pointwise else 1)
        partial_sums = block_rows * result_channels * 4
        return self.itemsize * (activations + weights) + partial_sums

    def fits(self, scheme: str, buffers: int) -> bool:
        largest = self.itemsize * max(map(math.prod, self.shards(scheme)))
        return largest <= LARGEST_SHARD and self.tensor_bytes(scheme) + buffers + largest <= BUDGET
