"""What the tensors that stay sharded between calls take of each core's L1."""

from __future__ import annotations

import math
from functools import lru_cache

from tico.program.sharding import BLOCK, HEIGHT, shard
from tico.program.specs import Spec
from tico.program.target import Target

MOST_TENSORS = 32
"""Every operator goes over those in L1, which in a very wide graph would take quadratic time."""


@lru_cache(4096)
def resident_bytes(spec: Spec, target: Target) -> int:
    """For a tensor whose sharding ttnn picked."""
    rows, channels = math.prod(spec.shape[:-1]), spec.shape[-1]
    itemsize = spec.nbytes // math.prod(spec.padded_shape)
    return itemsize * max(math.prod(shard(rows, channels, scheme, target)) for scheme in (HEIGHT, BLOCK))
