"""Matrix products. They read the first operand's padding as zeros, which makes the second's count for nothing."""

from __future__ import annotations

import math
from typing import Any

from tico.program.calls.elementwise import require_activation
from tico.program.calls.table import (
    KernelPath,
    declares,
    refuse_unless,
    require_dtype,
    require_tiles,
    tiles_of,
)
from tico.program.specs import DRAM, FLOATS, DataType, Memory, Spec, TtnnObject

NARROW = 8
"""ttnn spreads a product over a line of cores once one side of its result is this many times the other."""


def _product_path(
    a: Spec, b: Spec, *, transpose_a: bool = False, transpose_b: bool = False, **options: Any
) -> KernelPath:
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
    require_activation(activation)
    refuse_unless(2 <= b.rank <= a.rank, "needs matrices, the second of no higher rank than the first")
    rows, inner = reversed(a.shape[-2:]) if transpose_a else a.shape[-2:]
    depth, columns = reversed(b.shape[-2:]) if transpose_b else b.shape[-2:]
    refuse_unless(inner == depth, f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    batches_fit = math.prod(b.shape[:-2]) == 1 or a.shape[:-2] == b.shape[:-2]
    refuse_unless(batches_fit, "broadcasts only a second operand that is a single matrix")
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
    return result
