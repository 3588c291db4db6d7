"""What the tensors that stay sharded between calls take of each core's L1."""

from __future__ import annotations

import math
from functools import lru_cache

from tico.program.sharding import BLOCK, HEIGHT, LARGEST_SHARD, shard
from tico.program.specs import Spec
from tico.program.target import Target

MOST_TENSORS = 32
"""Every operator goes over those in L1, which in a very wide graph would take quadratic time."""


@lru_cache(4096)
def possible_shards(spec: Spec, target: Target) -> dict[str, int]:
    """The bytes of a shard under each scheme that a tensor may have. None was planned with too large ones."""
    rows, channels = math.prod(spec.shape[:-1]), spec.shape[-1]
    itemsize = spec.nbytes // math.prod(spec.padded_shape)
    sizes = {scheme: itemsize * math.prod(shard(rows, channels, scheme, target)) for scheme in (HEIGHT, BLOCK)}
    return {scheme: size for scheme, size in sizes.items() if size <= LARGEST_SHARD} or sizes


def resident_bytes(spec: Spec, target: Target) -> int:
    """For an interleaved tensor, or one whose sharding ttnn picked."""
    if spec.memory.is_interleaved:
        return spec.nbytes // math.prod(target.planning_grid)
    return max(possible_shards(spec, target).values())
