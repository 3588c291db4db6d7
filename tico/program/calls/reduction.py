"""Reductions, scans and sorting. Most clean their operand's padding by overwriting it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tico.program.calls.table import (
    KernelPath,
    axes_path,
    axis_of,
    declares,
    refuse_unless,
    require_dtype,
    require_interleaved,
    require_rows,
    require_tiles,
    tiles_of,
)
from tico.program.specs import (
    BFLOAT16,
    FLOAT32,
    INT32,
    UINT16,
    UINT32,
    DataType,
    Spec,
    TtnnObject,
    round_up,
)

Dims = int | Sequence[int]


def _reduced_shape(x: Spec, dim: Dims, keepdim: bool) -> list[int]:
    axes = {axis_of(x, each) for each in ([dim] if isinstance(dim, int) else dim)}
    refuse_unless(axes, "needs a dimension to reduce")
    kept = [axis for axis in range(x.rank) if keepdim or axis not in axes]
    return [1 if axis in axes else x.shape[axis] for axis in kept]


def _has_nothing_to_reduce(x: Spec, dim: Dims, *args: object, **kwargs: object) -> bool:
    return tuple(_reduced_shape(x, dim, True)) == x.shape


def _reduced(x: Spec, dim: Dims, keepdim: bool, dtypes: Sequence[DataType]) -> Spec:
    require_tiles(x)
    require_dtype(dtypes, x)
    require_interleaved(x)
    return x.like(shape=_reduced_shape(x, dim, keepdim))


def _reduction_path(x: Spec, dim: int | Sequence[int], *args: Any, **options: Any) -> KernelPath:
    dims = [each for each in ([dim] if isinstance(dim, int) else dim) if x.shape[each] > 1]
    return axes_path(x, dims) if dims else None


_REDUCTION = {"priced_as": "reduction", "view": _has_nothing_to_reduce, "spoils_fill": True, "path": _reduction_path}


@declares("ttnn.sum", **_REDUCTION)
@declares("ttnn.max", **_REDUCTION)
@declares("ttnn.min", **_REDUCTION)
def reduce(x: Spec, dim: Dims, keepdim: bool = False, *, compute_kernel_config: TtnnObject | None = None) -> Spec:
    return _reduced(x, dim, keepdim, (BFLOAT16, FLOAT32, INT32))


@declares("ttnn.mean", **_REDUCTION)
def mean(x: Spec, dim: Dims, keepdim: bool = False, *, compute_kernel_config: TtnnObject | None = None) -> Spec:
    return _reduced(x, dim, keepdim, (BFLOAT16, FLOAT32))


@declares("ttnn.argmax")
def argmax(x: Spec, dim: int, keepdim: bool = False) -> Spec:
    """The first of the largest. Takes and returns row-major."""
    require_rows(x)
    require_dtype((BFLOAT16, FLOAT32, INT32), x)
    require_interleaved(x)
    refuse_unless(axis_of(x, dim) == x.rank - 1, "reduces only the last dimension")
    return x.like(shape=_reduced_shape(x, dim, keepdim), dtype=UINT32)


@declares("ttnn.cumsum", path=lambda x, dim: axes_path(x, [dim]), priced_as="reduction")
def cumsum(x: Spec, dim: int) -> Spec:
    require_tiles(x)
    require_dtype((BFLOAT16, FLOAT32, INT32), x)
    require_interleaved(x)
    refuse_unless(x.rank <= 5, "takes rank 5 at most")
    axis_of(x, dim)
    return x.like()


def _sort_path(x: Spec, dim: int = -1, **options: Any) -> KernelPath:
    return {"row over several cores": tiles_of(x.shape[dim]) > 64}


@declares("ttnn.sort", spoils_fill=True, path=_sort_path)
def sort(x: Spec, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Spec, ...]:
    """Values and their indices. Equal values keep their order only with `stable`."""
    require_tiles(x)
    require_dtype((BFLOAT16, FLOAT32), x)
    require_interleaved(x)
    size = x.shape[axis_of(x, dim)]
    refuse_unless(size > 1, "needs at least two elements to sort")
    is_short = x.dtype is BFLOAT16 and round_up(size) < 2**16
    return x.like(), x.like(dtype=UINT16 if is_short else UINT32)
