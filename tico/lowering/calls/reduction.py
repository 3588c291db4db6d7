"""Reductions, scans and sorting. Most clean their operand's padding by overwriting it."""

from __future__ import annotations

from collections.abc import Sequence

from tico.lowering.calls.table import (
    axis_of,
    declares,
    require,
    require_dtype,
    require_interleaved,
    require_rows,
    require_tiles,
    resized,
)
from tico.lowering.specs import BFLOAT16, FLOAT32, INT32, UINT16, UINT32, Spec, Symbol

Dims = int | Sequence[int]


def _reduced_shape(x: Spec, dim: Dims, keepdim: bool) -> list[int]:
    axes = {axis_of(x, each) for each in ([dim] if isinstance(dim, int) else dim)}
    require(axes, "needs a dimension to reduce")
    kept = [axis for axis in range(x.rank) if keepdim or axis not in axes]
    return [1 if axis in axes else x.shape[axis] for axis in kept]


def _has_nothing_to_reduce(x: Spec, dim: Dims, *args: object, **kwargs: object) -> bool:
    return tuple(_reduced_shape(x, dim, True)) == x.shape


def reduce(x: Spec, dim: Dims, keepdim: bool = False, *, compute_kernel_config: Symbol | None = None) -> Spec:
    require_tiles(x)
    require_dtype((BFLOAT16, FLOAT32), x)
    require_interleaved(x)
    return x.like(shape=_reduced_shape(x, dim, keepdim))


for _name in ("sum", "mean", "max", "min"):
    declares(f"ttnn.{_name}", view=_has_nothing_to_reduce, spoils_fill=True)(reduce)


@declares("ttnn.prod", view=_has_nothing_to_reduce, spoils_fill=True)
def prod(x: Spec, dim: int, keepdim: bool = False) -> Spec:
    require_dtype((BFLOAT16,), x)
    require(x.rank <= 4, "takes rank 4 at most")
    return reduce(x, dim, keepdim)


@declares("ttnn.argmax")
def argmax(x: Spec, dim: int, keepdim: bool = False) -> Spec:
    """The first of the largest. Takes and returns row-major."""
    require_rows(x)
    require_dtype((BFLOAT16, FLOAT32, INT32), x)
    require_interleaved(x)
    require(axis_of(x, dim) == x.rank - 1, "reduces only the last dimension")
    return x.like(shape=_reduced_shape(x, dim, keepdim), dtype=UINT32)


@declares("ttnn.cumsum")
@declares("ttnn.cumprod")
def scan(x: Spec, dim: int) -> Spec:
    require_tiles(x)
    require_dtype((BFLOAT16, FLOAT32, INT32), x)
    require_interleaved(x)
    axis_of(x, dim)
    return x.like()


@declares("ttnn.sort", spoils_fill=True)
def sort(x: Spec, dim: int = -1, descending: bool = False) -> tuple[Spec, ...]:
    """Values and their indices. Equal values come in no promised order."""
    require_tiles(x)
    require_dtype((BFLOAT16,), x)
    require_interleaved(x)
    require(1 < x.shape[axis_of(x, dim)] < 2**15, "sorts between 2 and 32767 elements")
    return x.like(), x.like(dtype=UINT16)


@declares("ttnn.topk", spoils_fill=True)
def topk(x: Spec, k: int, dim: int = -1, largest: bool = True) -> tuple[Spec, ...]:
    """Values and their indices, sorted. Equal values come in no promised order."""
    axis = axis_of(x, dim)
    require(0 < k <= x.shape[axis], "needs k between 1 and the size of the dimension")
    return tuple(spec.like(shape=resized(x.shape, axis, k)) for spec in sort(x, dim))
