"""Functions that move elements to or from the places that a tensor names."""

from __future__ import annotations

from tico.program.calls.movement import PLAIN_FORMATS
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
    resized,
    tiles_of,
)
from tico.program.specs import (
    BFLOAT16,
    FLOAT32,
    INT32,
    ROW_MAJOR,
    TILE,
    TILE_SIZE,
    UINT32,
    Layout,
    Spec,
)


def _embedding_path(indices: Spec, table: Spec, *, layout: Layout = ROW_MAJOR) -> KernelPath:
    is_fused = layout is TILE and indices.shape[-1] % TILE_SIZE == table.shape[-1] % TILE_SIZE == 0
    return {"tilizes as it reads": is_fused}


@declares("ttnn.embedding", exact=True, picks_from=1, path=_embedding_path)
def embedding(indices: Spec, table: Spec, *, layout: Layout = ROW_MAJOR) -> Spec:
    """Rows of `table`. ttnn does not check the indices: give their Upload `bounds`."""
    refuse_unless(indices.dtype is UINT32 and indices.rank in (1, 2), "needs uint32 indices of rank 1 or 2")
    refuse_unless(table.dtype is BFLOAT16 and table.rank == 2, "needs a bfloat16 table of rank 2")
    require_rows(table)
    require_rows(indices)
    return indices.like(shape=(*indices.shape, table.shape[1]), dtype=BFLOAT16, layout=layout)


def _require_index(x: Spec, dim: int, index: Spec) -> None:
    axis = axis_of(x, dim)
    refuse_unless(index.rank == x.rank, "needs an index of the tensor's rank")
    fits = resized(index.shape, axis, 0) == resized(x.shape, axis, 0)
    refuse_unless(fits, "needs an index that differs from the tensor only in `dim`")
    require_interleaved(x, index)


def _gather_path(x: Spec, dim: int, index: Spec) -> KernelPath:
    return {**axes_path(x, [dim]), "row over several cores": tiles_of(max(x.shape[dim], index.shape[dim])) > 60}


@declares("ttnn.gather", spoils_fill=True, exact=True, picks_from=0, path=_gather_path)
def gather(x: Spec, dim: int, index: Spec) -> Spec:
    """As torch.gather."""
    _require_index(x, dim, index)
    refuse_unless(x.rank > 1, "needs rank 2 or more")
    require_tiles(x, index)
    require_dtype(PLAIN_FORMATS, x)
    refuse_unless(index.dtype is UINT32, "needs a uint32 index")
    return x.like(shape=index.shape)


@declares("ttnn.scatter_add")
def scatter_add(x: Spec, dim: int, index: Spec, source: Spec) -> Spec:
    """As torch.scatter_add."""
    _require_index(x, dim, index)
    require_dtype((BFLOAT16, FLOAT32, INT32), x)
    require_dtype((INT32, UINT32), index)
    refuse_unless(source.shape == index.shape, "needs a source of the index's shape")
    refuse_unless(source.dtype is x.dtype, "needs a source of the tensor's dtype")
    refuse_unless(x.dtype is BFLOAT16 or x.layout is not TILE, "takes 32-bit tensors only row-major")
    return x.like()
