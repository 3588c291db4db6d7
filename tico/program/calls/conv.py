"""Convolution, pooling and upsampling.

Images are NHWC. Convolutions and pools take them flattened to [1, 1, N*H*W, C] or not, in either
layout, and return them flattened. `padding` is (height, width) or (top, bottom, left, right).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tico.program.calls.elementwise import require_activation
from tico.program.calls.table import (
    FLOAT32_DESTINATION_TILES,
    KernelPath,
    declares,
    destination_tiles,
    refuse_unless,
    require_dtype,
    require_rows,
    tiles_of,
)
from tico.program.sharding import BLOCK, HEIGHT, Window, shard, splits_into_tiles
from tico.program.specs import (
    BFLOAT8_B,
    BFLOAT16,
    FLOAT32,
    ROW_MAJOR,
    TILE,
    TILE_SIZE,
    DataType,
    Layout,
    Memory,
    Spec,
    TtnnObject,
    round_up,
    unary,
)
from tico.program.target import SMALLEST

Sizes = Sequence[int]
_NO_SLICES = "may find no slices of the image that fit in L1"


def four_sides(padding: Sizes) -> tuple[int, ...]:
    """Top, bottom, left, right."""
    return tuple(padding) if len(padding) == 4 else (padding[0], padding[0], padding[1], padding[1])


def window_counts(
    image: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[int]:
    """The height and width of the result."""
    sides, counts = four_sides(padding), []
    for axis in range(2):
        before, after = sides[2 * axis : 2 * axis + 2]
        room = image[axis] + before + after - dilation[axis] * (kernel[axis] - 1) - 1
        refuse_unless(room >= 0, "needs an image no smaller than its window")
        count = (room + (stride[axis] - 1 if ceil_mode else 0)) // stride[axis] + 1
        starts_outside = ceil_mode and (count - 1) * stride[axis] >= image[axis] + before
        counts.append(count - starts_outside)
    return counts


def widest_kernel(channels: int, dtype: DataType, config: TtnnObject) -> int:
    """How many pixels a convolution's reader can fetch at once. It fetches each row of an undilated window whole."""
    scheme = config.option("shard_layout")
    is_split = scheme is not None and scheme.name == BLOCK
    on_a_core = shard(TILE_SIZE, channels, BLOCK, SMALLEST)[1] if is_split else round_up(channels)
    return SMALLEST.packet_bytes // (on_a_core * (4 if dtype is FLOAT32 else 2))


def averages_fit(channels: int, kernel: Sizes, compute_config: TtnnObject | None) -> bool:
    """An average over 32 pixels or fewer takes up to 8 tiles of channels at a time, whatever the register holds."""
    at_a_time = 4 if math.prod(kernel) > TILE_SIZE else 8
    return min(math.ceil(channels / TILE_SIZE), at_a_time) <= destination_tiles(compute_config)


def pools_into_tiles(x: Spec) -> bool:
    """Whether a pool of `x` may give tiles. It keeps the shards that `x` has, and otherwise makes its own."""
    return (x.layout is TILE and not x.memory.is_interleaved) or splits_into_tiles(x.shape[-1])


def _window(
    x: Spec, image: Sizes, result: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Sizes
) -> Window:
    top, bottom, left, right = four_sides(padding)
    geometry = tuple(kernel), tuple(stride), tuple(dilation), ((top, bottom), (left, right))
    return Window(tuple(image), tuple(result), *geometry, 4 if x.dtype is FLOAT32 else 2, SMALLEST)


def _require_image(x: Spec, batch: int, height: int, width: int, channels: int) -> None:
    shapes = (batch, height, width, channels), (1, 1, batch * height * width, channels)
    refuse_unless(x.shape in shapes, f"needs an image of shape {list(shapes[0])}, flattened or not")


def _convolution_path(
    *,
    in_channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    **options: Any,
) -> KernelPath:
    return {
        "as a product": max(*kernel_size, *stride) == 1,
        "one line": kernel_size[0] == 1 < max(*kernel_size, *stride),
        "dilated": dilation[1] > 1,
        "few channels": in_channels <= TILE_SIZE // 2,
    }


@declares(
    "ttnn.conv2d",
    prepares=("weight_tensor", "bias_tensor"),
    compute_config="compute_config",
    multiply_adds=lambda weight_tensor, **options: math.prod(weight_tensor.shape[1:]),
    path=_convolution_path,
    priced_as="convolution",
)
def conv2d(
    *,
    input_tensor: Spec,
    weight_tensor: Spec,
    device: TtnnObject,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sizes,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    dtype: DataType | None = None,
    bias_tensor: Spec | None = None,
    conv_config: TtnnObject | None = None,
    compute_config: TtnnObject | None = None,
    slice_config: TtnnObject | None = None,
) -> Spec:
    """The weight is OIHW and the bias [1, 1, 1, O], both row-major in Memory.HOST."""
    image = (input_height, input_width)
    _require_image(input_tensor, batch_size, *image, in_channels)
    require_dtype((BFLOAT16, FLOAT32, BFLOAT8_B), input_tensor)
    expected = (out_channels, in_channels // groups, *kernel_size)
    refuse_unless(weight_tensor.shape == expected, f"needs a weight of shape {list(expected)}")
    refuse_unless(not bias_tensor or bias_tensor.shape == (1, 1, 1, out_channels), "needs a 4-D bias")
    for weight in filter(None, (weight_tensor, bias_tensor)):
        refuse_unless(weight.memory is Memory.HOST, "prepares its weights from the host")
        require_rows(weight)
        require_dtype((BFLOAT16, FLOAT32), weight)
    config = conv_config or TtnnObject("ttnn.Conv2dConfig")()
    require_activation(config.option("activation"))
    refuse_unless(config.option("activation") != unary("GELU"), "takes a GELU without parameters from a coarse table")
    is_matmul = (*kernel_size, *stride) == (1, 1, 1, 1) and not any(padding)
    fetched = kernel_size[1] if dilation[1] == 1 else 1
    fits = is_matmul or fetched <= widest_kernel(in_channels, input_tensor.dtype, config)
    refuse_unless(fits, f"does not compile where a row of its window has more than {SMALLEST.packet_bytes} bytes")
    counts = window_counts(image, kernel_size, stride, padding, dilation, False)
    shape = (1, 1, batch_size * math.prod(counts), out_channels)
    layout = config.option("output_layout", TILE)
    is_sliced = input_tensor.memory is Memory.DRAM and slice_config is None
    ends = (batch_size, *image, in_channels), (batch_size, *counts, out_channels)
    window = _window(input_tensor, *ends, kernel_size, stride, dilation, padding)
    refuse_unless(not is_sliced or window.convolution_can_be_sliced, _NO_SLICES)
    scheme = config.option("shard_layout")
    is_safe = not window.has_one_inner_block or (scheme is not None and scheme.name == HEIGHT)
    refuse_unless(is_safe, "gives noise on a window of one line and 32 channels or fewer, unless it is height-sharded")
    memory = Memory.DRAM if is_sliced else Memory.PICKED
    return Spec(shape, dtype or input_tensor.dtype, layout, memory, scheme=scheme and scheme.name)


def _pool_path(
    x: Spec,
    batch: int,
    height: int,
    width: int,
    channels: int,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    *args: Any,
    **options: Any,
) -> KernelPath:
    return {
        "window beyond a tile": math.prod(kernel) > TILE_SIZE,
        "channels beyond the destination": tiles_of(channels) > FLOAT32_DESTINATION_TILES,
        "padded channels": channels % TILE_SIZE,
        "padded image": any(padding),
    }


@declares("ttnn.max_pool2d", path=_pool_path, priced_as="pool")
def max_pool2d(
    x: Spec,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool = False,
    *,
    output_layout: Layout = ROW_MAJOR,
    config_tensor_in_dram: bool = False,
) -> Spec:
    _require_image(x, batch_size, input_h, input_w, channels)
    require_dtype((BFLOAT16, BFLOAT8_B), x)
    sides = four_sides(padding)
    within = max(sides[:2]) <= kernel_size[0] // 2 and max(sides[2:]) <= kernel_size[1] // 2
    refuse_unless(within, "pads by at most half its window")
    counts = window_counts((input_h, input_w), kernel_size, stride, padding, dilation, ceil_mode)
    ends = (batch_size, input_h, input_w, channels), (batch_size, *counts, channels)
    window = _window(x, *ends, kernel_size, stride, dilation, padding)
    refuse_unless(x.memory is not Memory.DRAM or window.pool_can_be_sliced, _NO_SLICES)
    refuse_unless(output_layout is ROW_MAJOR or pools_into_tiles(x), "puts these channels in the wrong places of tiles")
    shape = (1, 1, batch_size * math.prod(counts), channels)
    return Spec(shape, BFLOAT16, output_layout, Memory.PICKED, scheme=x.scheme)


@declares("ttnn.avg_pool2d", path=_pool_path, priced_as="pool")
def avg_pool2d(
    x: Spec,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    output_layout: Layout = ROW_MAJOR,
    config_tensor_in_dram: bool = False,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    fits = averages_fit(channels, kernel_size, compute_kernel_config)
    refuse_unless(fits, "overruns its register with float32 accumulation, over 128 channels and a window of 32 or less")
    image = (x, batch_size, input_h, input_w, channels)
    window = (kernel_size, stride, padding, (1, 1), ceil_mode)
    return max_pool2d(*image, *window, output_layout=output_layout)


@declares("ttnn.upsample", priced_as="move")
def upsample(x: Spec, scale_factor: Sizes) -> Spec:
    """Repeats each pixel. `x` is [N, H, W, C], not flattened, and `scale_factor` is [height, width]."""
    refuse_unless(x.rank == 4, "needs rank 4")
    require_rows(x)
    require_dtype((BFLOAT16, FLOAT32), x)
    batch, height, width, channels = x.shape
    return x.like(shape=(batch, height * scale_factor[0], width * scale_factor[1], channels))
