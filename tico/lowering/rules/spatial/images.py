"""The operators with which placement brings images to their convolutions."""

from __future__ import annotations

import math

from tico.ir import Builder, Value, ops
from tico.lowering.place.averages import AVERAGE_IMAGES
from tico.lowering.place.batches import JOIN_IMAGES, joins_in_l1
from tico.lowering.place.images import INPUT_IMAGE
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.sharding import BUDGET
from tico.program.specs import BFLOAT16, DRAM, L1, ROW_MAJOR, TILE, TILE_SIZE, Spec
from tico.program.steps import DeviceTensor, Permutes, Upload, Windows

_MOST_CHANNELS = 2048


@lowers(INPUT_IMAGE, layout=TILE, sharded=True)
def input_image(
    tt: Lowerer,
    x: Value,
    *,
    images: range,
    batch: int,
    shape: tuple[int, ...],
    permutes: Permutes,
    windows: Windows | None,
) -> DeviceTensor:
    host, count = tt.host_of(x), len(images)
    assert host is not None
    flat = DeviceTensor(Spec((1, 1, count * math.prod(shape[:2]), shape[2]), tt.format(tt.result), TILE, fill=0))
    batched = tuple(((count, *sizes), (0, *(axis + 1 for axis in order))) for sizes, order in permutes)
    rows = (images.start, images.stop) if batch > count else None
    tt.program.steps.append(Upload(host, flat, source=tt.source, permutes=batched, rows=rows, windows=windows))
    return flat


@lowers(JOIN_IMAGES, layout=TILE, sharded=True)
def join_in_l1(tt: Lowerer, *parts: Value) -> DeviceTensor:
    """ttnn joins no shards of rows, but takes them interleaved over the same cores."""
    tensors = [tt.tiles(part, sharded=True) for part in parts]
    nbytes = sum(x.spec.nbytes for x in tensors)
    refuse_unless(all(x.shape[2] % TILE_SIZE == 0 for x in tensors), "the parts are not whole tiles")
    refuse_unless(any(x.memory is not DRAM for x in tensors) and joins_in_l1(nbytes, tt.target), "they belong in DRAM")
    refuse_unless(tt.bytes_in_l1() + 2 * nbytes // math.prod(tt.target.planning_grid) <= BUDGET, "L1 has no room")
    interleaved = [x if x.memory.is_interleaved else tt.to_memory_config(x, L1) for x in tensors]
    return tt.concat(interleaved, 2, memory_config=L1)


@composes(JOIN_IMAGES)
def join_in_dram(g: Builder, *parts: Value) -> Value:
    return g.concat(parts, 2)


@lowers(AVERAGE_IMAGES, layout=TILE, sharded=True)
def average_in_l1(tt: Lowerer, x: Value) -> DeviceTensor:
    batch, height, width, channels = x.static_shape
    held = tt.held(x)
    refuse_unless(len(held) == 1 and held[0].memory is not DRAM, "the images are not in L1")
    refuse_unless(tt.format(x) is BFLOAT16 and joins_in_l1(held[0].spec.nbytes, tt.target), "L1 has no room")
    refuse_unless(channels <= _MOST_CHANNELS, "L1 has no room for the buffers of a row")
    tt.spill(keep=held)
    rows = tt.to_layout(tt.to_memory_config(held[0], L1), ROW_MAJOR)
    images = tt.to_layout(tt.reshape(rows, (batch, 1, height * width, channels)), TILE)
    means = tt.mean(images, [2], True, compute_kernel_config=tt.formats.compute)
    return tt.to_memory_config(tt.reshape(means, (batch, channels)), DRAM)


@composes(AVERAGE_IMAGES)
def average_in_dram(g: Builder, x: Value) -> Value:
    return g.reduce(ops.MEAN, x, (1, 2))
