"""Matrix products. They read the first operand's padding as zeros, which makes the second's count for nothing."""

from __future__ import annotations

import math
from typing import Any

from tico.program.calls.elementwise import require_activation
from tico.program.calls.table import (
    FLOAT32_DESTINATION_TILES,
    FLOAT32_TILE_BYTES,
    KernelPath,
    declares,
    destination_tiles,
    refuse_unless,
    require_dtype,
    require_rows,
    require_tiles,
    tile_bytes,
    tiles_of,
)
from tico.program.sharding import BANKS, tiles_in_a_bank
from tico.program.specs import BFLOAT16, DRAM, FLOATS, UINT16, DataType, Memory, Spec, TtnnObject

RECTANGLE_CONFIG = "ttnn.MatmulMultiCoreReuseMultiCastProgramConfig"
"""Each row of cores shares its rows of the first operand, and each column its columns of the second."""
LINE_CONFIG = "ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig"
"""All cores share one operand, the first with `mcast_in0`, and each reads its own part of the other."""
BANKED_CONFIG = "ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig"
"""For one row of tiles. The core next to each DRAM bank computes the columns that lie in it."""
_BLOCKS = ("per_core_M", "per_core_N", "out_block_h", "out_block_w", "out_subblock_h", "out_subblock_w", "in0_block_w")
NARROW = 8
"""ttnn spreads a product over a line of cores once one side of its result is this many times the other."""


def blocks_of(config: TtnnObject) -> list[int]:
    """In tiles, the height and width of a core's share, of a block of it and of a subblock; and last the depth."""
    return [config.option(name) for name in _BLOCKS]


def fused_activation(
    *, activation: TtnnObject | None = None, program_config: TtnnObject | None = None, **options: Any
) -> TtnnObject | None:
    return program_config.option("fused_activation") if program_config else activation


def block_bytes(a: Spec, b: Spec, result: Spec, height: int, width: int, depth: int) -> int:
    """Two blocks of each operand, one of the result with its float32 partial sums, and the bias."""
    operands = 2 * depth * (height * tile_bytes(a) + width * tile_bytes(b))
    return operands + height * width * (tile_bytes(result) + FLOAT32_TILE_BYTES) + (width + 2) * FLOAT32_TILE_BYTES


def banked_bytes(b: Spec, depth: int) -> int:
    """Three blocks of a bank's columns, two of the row, and the result with its partial sums and its bias."""
    width = tiles_in_a_bank(b) + FLOAT32_DESTINATION_TILES  # ttnn fills it up to whole subblocks
    return depth * (3 * width * tile_bytes(b) + FLOAT32_TILE_BYTES) + 2 * width * FLOAT32_TILE_BYTES


def _product_buffers(
    a: Spec, b: Spec, *, dtype: DataType | None = None, program_config: TtnnObject | None = None, **options: Any
) -> int | None:
    if program_config is None:
        return None
    if program_config.path == BANKED_CONFIG:
        return banked_bytes(b, program_config.option("in0_block_w"))
    _, _, height, width, _, _, depth = blocks_of(program_config)
    return block_bytes(a, b, a.like(dtype=dtype or a.dtype), height, width, depth)


def _folded_sizes(a: Spec, b: Spec) -> tuple[int, int, int]:
    """The matrices of a stack are taken in turn, each with its own rows."""
    items = math.prod(a.shape[:-2]) if math.prod(b.shape[:-2]) == 1 else 1
    return items * tiles_of(a.shape[-2]), tiles_of(a.shape[-1]), tiles_of(b.shape[-1])


def _require_blocks(a: Spec, b: Spec, config: TtnnObject, compute: TtnnObject | None) -> None:
    (rows, inner, columns), (across, down) = _folded_sizes(a, b), config.option("compute_with_storage_grid_size")
    height, width, block_h, block_w, sub_h, sub_w, depth = blocks_of(config)
    folds = math.prod(b.shape[:-2]) == 1 or not config.option("fuse_batch")
    refuse_unless(folds, "folds the batch only for a second operand that is a single matrix")
    nested = (height, block_h), (width, block_w), (block_h, sub_h), (block_w, sub_w), (inner, depth)
    refuse_unless(all(whole % part == 0 for whole, part in nested), "needs blocks that divide each other")
    refuse_unless(sub_h * sub_w <= destination_tiles(compute), "needs a subblock that its register holds")
    if config.path == LINE_CONFIG:
        down, across = (1, down * across) if config.option("mcast_in0") else (down * across, 1)
    refuse_unless(height * down >= rows and width * across >= columns, "needs more cores than the grid has")


def _require_banks(a: Spec, b: Spec, config: TtnnObject | None) -> None:
    path = config and config.path
    refuse_unless(b.memory is Memory.BANKED and path in (BANKED_CONFIG, RECTANGLE_CONFIG), "cannot read from banks so")
    assert config is not None
    if path == BANKED_CONFIG:
        refuse_unless(_folded_sizes(a, b)[0] == 1 and not a.memory.is_interleaved, "needs one sharded row of tiles")
    else:
        is_whole = config.option("out_block_w") == config.option("per_core_N")
        refuse_unless(is_whole, "reads from banks the first block of a core's columns for every block")


def _blocked_path(a: Spec, b: Spec, config: TtnnObject) -> KernelPath:
    if config.path == BANKED_CONFIG:
        return {"uneven shares": tiles_of(b.shape[-1]) % BANKS}
    (rows, inner, columns), (height, width, block_h, block_w, _, _, depth) = _folded_sizes(a, b), blocks_of(config)
    return {
        "a matrix for each item": math.prod(b.shape[:-2]) > 1,
        "wide": config.option("mcast_in0") is True,
        "tall": config.option("mcast_in0") is False,
        "uneven shares": rows % height or columns % width,
        "several blocks": (height, width) != (block_h, block_w),
        "partial sums": inner > depth,
    }


def _product_path(
    a: Spec, b: Spec, *, transpose_a: bool = False, transpose_b: bool = False, **options: Any
) -> KernelPath:
    if config := options.get("program_config"):
        return _blocked_path(a, b, config)
    rows, inner = reversed(a.shape[-2:]) if transpose_a else a.shape[-2:]
    height, width = math.prod(a.shape[:-2]) * tiles_of(rows), tiles_of(b.shape[-2 if transpose_b else -1])
    is_batched = math.prod(b.shape[:-2]) > 1
    is_narrow = not is_batched and (min(height, width) == 1 or max(height, width) > NARROW * min(height, width))
    return {
        "a matrix for each item": is_batched,
        "wide": is_narrow and width >= height,
        "tall": is_narrow and width < height,
        "partial sums": tiles_of(inner) > 2,
    }


def _inner_size(a: Spec, b: Spec, *, transpose_a: bool = False, **options: Any) -> int:
    return a.shape[-2 if transpose_a else -1]


_PRODUCT = {
    "compute_config": "compute_kernel_config",
    "multiply_adds": _inner_size,
    "path": _product_path,
    "priced_as": "product",
    "buffer_bytes": _product_buffers,
}


@declares("ttnn.matmul", **_PRODUCT)
def matmul(
    a: Spec,
    b: Spec,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    activation: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
    core_grid: TtnnObject | None = None,
    program_config: TtnnObject | None = None,
) -> Spec:
    """`activation` is a `specs.unary`, and costs a launch of its own without `core_grid`."""
    require_tiles(a, b)
    require_dtype(FLOATS, a, b)
    require_activation(fused_activation(activation=activation, program_config=program_config))
    refuse_unless(2 <= b.rank <= a.rank, "needs matrices, the second of no higher rank than the first")
    rows, inner = reversed(a.shape[-2:]) if transpose_a else a.shape[-2:]
    depth, columns = reversed(b.shape[-2:]) if transpose_b else b.shape[-2:]
    refuse_unless(inner == depth, f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    batches_fit = math.prod(b.shape[:-2]) == 1 or a.shape[:-2] == b.shape[:-2]
    refuse_unless(batches_fit, "broadcasts only a second operand that is a single matrix")
    is_banked = program_config is not None and program_config.path == BANKED_CONFIG
    if is_banked or b.memory is Memory.BANKED:
        _require_banks(a, b, program_config)
    if program_config is not None:
        refuse_unless(not (activation or core_grid), "takes its grid and its activation from a program config")
    if program_config is not None and not is_banked:
        _require_blocks(a, b, program_config, compute_kernel_config)
    memory = DRAM if a.memory.is_interleaved else Memory.PICKED
    return a.like(shape=(*a.shape[:-2], rows, columns), dtype=dtype or a.dtype, memory=memory)


@declares("ttnn.linear", **_PRODUCT)
def linear(a: Spec, b: Spec, *, bias: Spec | None = None, **options: Any) -> Spec:
    """`b` is [in, out], unlike PyTorch's weight. `bias` is [out] or [1, out]."""
    result = matmul(a, b, **options)
    if bias is not None:
        require_tiles(bias)
        require_dtype(FLOATS, bias)
        is_row = bias.shape[-1:] == result.shape[-1:] and math.prod(bias.shape[:-1]) == 1
        refuse_unless(is_row and bias.rank <= result.rank, "needs a bias of one row")
        refuse_unless(
            (bias.memory is Memory.BANKED) == (b.memory is Memory.BANKED), "needs the bias where the weight is"
        )
    return result


@declares(
    "ttnn.sparse_matmul",
    **{**_PRODUCT, "priced_as": "sparse product", "from_dram": ("sparsity", "indices")},
)
def sparse_matmul(
    a: Spec,
    b: Spec,
    *,
    sparsity: Spec,
    program_config: TtnnObject,
    indices: Spec | None = None,
    is_input_a_sparse: bool = False,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    """`a` times each matrix of `b` [1, E, K, N], or zeros where `sparsity` is 0. With `indices`, times only those.

    `a` is [1, 1, M, K], or with `is_input_a_sparse` has rows of its own for each product.
    """
    require_tiles(a, b)
    require_dtype(FLOATS, a, b)
    refuse_unless(a.rank == b.rank == 4 and b.shape[0] == 1 and a.shape[3] == b.shape[2], "needs stacks that fit")
    require_rows(sparsity)
    refuse_unless((sparsity.shape, sparsity.dtype) == ((1, 1, 1, b.shape[1]), BFLOAT16), "needs a row of bfloat16")
    count = b.shape[1]
    if indices is not None:
        require_rows(indices)
        count = indices.shape[-1]
        fits = indices.dtype is UINT16 and math.prod(indices.shape) == count <= b.shape[1]
        refuse_unless(fits, "needs a row of uint16, with no more indices than matrices")
    refuse_unless(a.shape[:2] == (1, count if is_input_a_sparse else 1), "needs rows for each product, or for all")
    refuse_unless(program_config.option("mcast_in0"), "sends only the first operand to all cores")
    _require_blocks(a, b, program_config, compute_kernel_config)
    cores = math.ceil(tiles_of(b.shape[3]) / program_config.option("per_core_N"))
    refuse_unless(cores == math.prod(program_config.option("compute_with_storage_grid_size")), "needs a full grid")
    return a.like(shape=(*(1,) * (1 if is_input_a_sparse else 3), count, a.shape[2], b.shape[3]), memory=DRAM)
