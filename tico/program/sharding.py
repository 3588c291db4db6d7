"""How ttnn shards a flattened image over a grid of cores. It picks the exact shards, so these err on the large side."""

from __future__ import annotations

import math

from tico.program.specs import TILE_SIZE, round_up
from tico.program.target import Target

HEIGHT, BLOCK = "HEIGHT_SHARDED", "BLOCK_SHARDED"


def _share(size: int, cores: int) -> int:
    """What one core gets of an axis. ttnn may leave cores idle so that the shares are even."""
    tiles = math.ceil(size / TILE_SIZE)
    even = next(count for count in range(min(cores, tiles), 0, -1) if -tiles % count < math.ceil(tiles / count))
    return math.ceil(tiles / even) * TILE_SIZE


def shard(rows: int, channels: int, scheme: str, target: Target) -> tuple[int, int]:
    """The rows and channels of a flattened image that one core holds."""
    down, across = target.planning_grid
    if scheme == HEIGHT:
        return _share(rows, down * across), round_up(channels)
    return _share(rows, down), _share(channels, across)
