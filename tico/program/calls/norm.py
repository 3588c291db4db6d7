"""Normalisations and softmax."""

from __future__ import annotations

import math
from typing import Any

from tico.program.calls.table import (
    FLOAT32_TILE_BYTES,
    KernelPath,
    axes_path,
    axis_of,
    declares,
    refuse_unless,
    require_dtype,
    require_tiles,
    tiles_of,
)
from tico.program.specs import BFLOAT8_B, BFLOAT16, FLOAT32, TILE_SIZE, Spec, TtnnObject

SHARDED_NORM_CONFIG = "ttnn.LayerNormShardedMultiCoreProgramConfig"


def _require_narrow(*operands: Spec | None) -> None:
    """These kernels subtract on the matrix engine, so what float32 numbers near 100 differ by is lost."""
    refuse_unless(
        all(x.dtype is not FLOAT32 for x in filter(None, operands)), "keeps only 10 bits of a float32's mantissa"
    )
    require_dtype((BFLOAT16, BFLOAT8_B), *operands)


def _norm_path(x: Spec, **options: Any) -> KernelPath:
    """ttnn goes over a row in several passes once its buffers outgrow L1, which no row of 64 tiles makes them do."""
    if config := options.get("program_config"):
        return {"several subblocks": config.option("block_w") > config.option("subblock_w")}
    tiles = tiles_of(x.shape[-1])
    return {"padded row": x.shape[-1] % TILE_SIZE, "long row": 64 < tiles <= 256, "row beyond L1": tiles > 256}


def _norm_buffers(x: Spec, **options: Any) -> int:
    """It holds a whole row of the input, the weight and the bias, and three more in float32."""
    return (tiles_of(x.shape[-1]) + 8) * (3 * 2048 + 3 * FLOAT32_TILE_BYTES)


@declares(
    "ttnn.layer_norm",
    compute_config="compute_kernel_config",
    path=_norm_path,
    priced_as="norm",
    buffer_bytes=_norm_buffers,
)
@declares(
    "ttnn.rms_norm",
    compute_config="compute_kernel_config",
    path=_norm_path,
    priced_as="norm",
    buffer_bytes=_norm_buffers,
)
def norm(
    x: Spec,
    *,
    epsilon: float = 1e-12,
    weight: Spec | None = None,
    bias: Spec | None = None,
    residual_input_tensor: Spec | None = None,
    program_config: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    """Normalises `x + residual_input_tensor` over the last dimension."""
    require_tiles(x, weight, bias, residual_input_tensor)
    _require_narrow(x, residual_input_tensor)
    require_dtype((BFLOAT16, FLOAT32), weight, bias)
    refuse_unless(x.rank, "needs a dimension to normalise")
    refuse_unless(program_config is None or not x.memory.is_interleaved, "takes a config only for shards")
    for row in filter(None, (weight, bias)):
        is_row = row.shape[-1:] == x.shape[-1:] and math.prod(row.shape[:-1]) == 1
        refuse_unless(is_row, "needs a weight and a bias of one row")
    if residual_input_tensor is not None:
        refuse_unless(residual_input_tensor.shape == x.shape, "needs a residual of the input's shape")
    return x.like()


def _softmax_path(x: Spec, dim: int = -1, **options: Any) -> KernelPath:
    return {**axes_path(x, [dim]), **(_norm_path(x) or {})}


@declares(
    "ttnn.softmax", spoils_fill=True, compute_config="compute_kernel_config", path=_softmax_path, priced_as="softmax"
)
def softmax(
    x: Spec,
    dim: int = -1,
    *,
    numeric_stable: bool = True,
    compute_kernel_config: TtnnObject | None = None,
) -> Spec:
    require_tiles(x)
    _require_narrow(x)
    refuse_unless(numeric_stable, "overflows without numeric_stable")
    axis_of(x, dim)
    return x.like()
