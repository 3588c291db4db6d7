"""How ttnn shards a flattened image over a grid of cores, and what a sliding window then takes of each core's L1.

ttnn picks the exact shards, so these estimates err on the large side. `benchmarks/windows.py` holds them to the mock.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tico.program.specs import TILE_SIZE, DataType, Memory, Spec, TtnnObject, round_up
from tico.program.target import SMALLEST, TARGETS, Target

HEIGHT, BLOCK, WIDTH = "HEIGHT_SHARDED", "BLOCK_SHARDED", "WIDTH_SHARDED"
BUDGET = 1_000_000
"""Of a core's 1,360,000 bytes. The rest is for holes between buffers."""
LARGEST_SHARD = 250_000
POOL_BUFFERS = 150_000
_FEW_CHANNELS = 16
BANKS = next(target.dram_banks for target in TARGETS if target.gains_by_banks)


def tiles_in_a_bank(weight: Spec) -> int:
    """The width of its shards, as Memory.BANKED."""
    return math.ceil(weight.padded_shape[-1] / TILE_SIZE / BANKS)


def memory_config_of(spec: Spec) -> Memory | TtnnObject | None:
    """For an upload. None leaves it on the host."""
    if spec.memory is not Memory.BANKED:
        return None if spec.memory is Memory.HOST else spec.memory
    banks = TtnnObject("ttnn.num_cores_to_corerangeset")(BANKS, TtnnObject("ttnn.CoreCoord")(BANKS, 1), True)
    size = spec.padded_shape[-2], tiles_in_a_bank(spec) * TILE_SIZE
    shards = TtnnObject("ttnn.ShardSpec")(banks, size, TtnnObject("ttnn.ShardOrientation.ROW_MAJOR"))
    layout = TtnnObject(f"ttnn.TensorMemoryLayout.{WIDTH}")
    return TtnnObject("ttnn.MemoryConfig")(layout, TtnnObject("ttnn.BufferType.DRAM"), shards)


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
    if scheme == WIDTH:
        return round_up(rows), _share(channels, down * across)
    return _share(rows, down), _share(channels, across)


def splits_into_tiles(channels: int) -> bool:
    """Whether a pool that spreads the channels over the cores of any board gives each core whole tiles of them.

    It counts the cores by tiles, but then deals the channels out evenly, in steps of 8.
    """
    shares = (_share(channels, cores) for target in TARGETS for cores in (*target.grid, math.prod(target.grid)))
    counts = ((share, math.ceil(channels / share)) for share in shares)
    return all(cores == 1 or round_up(math.ceil(channels / cores), 8) == share for share, cores in counts)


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
    is_row_major: bool = False
    """Whether the image is known to arrive so. A few channels are then not padded to a tile."""
    filter_format: DataType | None = None
    """If it is not the image's."""

    @property
    def flat_image(self) -> tuple[int, ...]:
        return (1, 1, math.prod(self.image[:3]), self.image[3])

    @property
    def scheme(self) -> str:
        """Rows alone are split while there are enough to keep a third of the cores busy, and few channels.

        Each core then reads all filters. If the channels could fill the grid too, that pays from four tiles a core.
        """
        rows, channels = math.prod(self.result[:3]), max(self.image[3], self.result[3])
        fills_the_grid = min(self.image[3], self.result[3]) >= SMALLEST.grid[1] * TILE_SIZE
        enough_rows = rows >= math.prod(SMALLEST.grid) * TILE_SIZE * (4 if fills_the_grid else 1 / 3)
        is_narrow = channels <= 2 * TILE_SIZE or (enough_rows and channels <= 512)
        return HEIGHT if is_narrow or self.has_one_inner_block else BLOCK

    @property
    def has_one_inner_block(self) -> bool:
        """A window of one line, whose channels may all lie on one core. Block-sharded, the convolution gives noise."""
        return self.kernel[0] == 1 and self.image[3] <= TILE_SIZE and not self.is_pointwise

    @property
    def is_pointwise(self) -> bool:
        """ttnn runs such a convolution as a matmul, with no halo."""
        return self.kernel == self.stride == (1, 1) and not any(map(any, self.padding))

    def shards(self, scheme: str) -> list[tuple[int, int]]:
        """Of the image and of the result."""
        shards = [shard(math.prod(x[:3]), x[3], scheme, self.target) for x in (self.image, self.result)]
        if self.is_row_major and scheme == HEIGHT and self.image[3] <= _FEW_CHANNELS and not self.is_pointwise:
            shards[0] = (shards[0][0], round_up(self.image[3], _FEW_CHANNELS // 2))
        if scheme != BLOCK or not self.is_pointwise:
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
            reach = self.reach[0]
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
        filter_bytes = Spec((TILE_SIZE, weights // TILE_SIZE), self.filter_format).nbytes if self.filter_format else 0
        return self.itemsize * activations + (filter_bytes or self.itemsize * weights) + partial_sums

    def fits(self, scheme: str, buffers: int) -> bool:
        largest = self.itemsize * max(map(math.prod, self.shards(scheme)))
        return largest <= LARGEST_SHARD and self.tensor_bytes(scheme) + buffers + largest <= BUDGET

    @property
    def reach(self) -> tuple[int, ...]:
        """The lines and columns that one window spans."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation))

    def with_images(self, count: int) -> Window:
        return replace(self, image=(count, *self.image[1:]), result=(count, *self.result[1:]))

    def part(self, axis: int, count: int) -> Window:
        """The window that makes `count` lines (axis 0) or columns (axis 1) from the middle of the result."""
        image, result, padding = list(self.image), list(self.result), list(self.padding)
        span = (count - 1) * self.stride[axis] + self.reach[axis]
        image[axis + 1], result[axis + 1] = min(span, image[axis + 1]), count
        padding[axis] = (0, span - image[axis + 1])
        return replace(self, image=tuple(image), result=tuple(result), padding=tuple(padding))

    @property
    def convolution_can_be_sliced(self) -> bool:
        """ttnn slices an image in DRAM into lines, or else into 32 columns, and pads each line to whole tiles.

        It never splits a batch, and its search takes minutes for a large one, so a batch has to fit whole.
        """
        whole = replace(self, target=SMALLEST, is_row_major=False, filter_format=None)
        slices = [whole]
        if self.image[0] == 1:
            slices += [whole.part(0, 1).part(1, round_up(self.result[2])), whole.part(1, TILE_SIZE)]
        return any(
            each.tensor_bytes(scheme) + each.buffer_bytes(scheme, TILE_SIZE) <= BUDGET
            for each in slices
            for scheme in ((HEIGHT,) if self.has_one_inner_block else (HEIGHT, BLOCK, WIDTH))
        )

    @property
    def pool_can_be_sliced(self) -> bool:
        """A pool's slices may be one column wide, and its shards have fewer channels than a tile."""
        whole = replace(self, target=SMALLEST)
        is_thin = self.image[3] <= _FEW_CHANNELS * math.prod(SMALLEST.grid)
        savings = {HEIGHT: 1, BLOCK: 1, WIDTH: TILE_SIZE // _FEW_CHANNELS if is_thin else 1}
        return any(
            whole.part(axis, 1).tensor_bytes(scheme) // saving + POOL_BUFFERS <= BUDGET
            for axis in range(2)
            for scheme, saving in savings.items()
        )
