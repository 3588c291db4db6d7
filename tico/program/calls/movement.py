"""Functions that move elements without computing on them."""

from __future__ import annotations

import math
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
    Memory,
    Spec,
    TtnnObject,
)

PLAIN_FORMATS = (BFLOAT16, FLOAT32, INT32, UINT32)
_ROWS_IN_L1_BYTES = 1 << 20
_LONG_ROWS = "holds whole rows in L1, and these are too long"


def _row_bytes(x: Spec) -> int:
    return (1, *x.shape)[-1] * (4 if x.dtype in (FLOAT32, INT32, UINT32) else 2)


def rows_fit(x: Spec, count: int = 4) -> bool:
    """Whether a core has room for so many rows. Most moves work on whole rows, even where they are given tiles."""
    return count * _row_bytes(x) <= _ROWS_IN_L1_BYTES


def _to_layout_path(x: Spec, layout: Layout) -> KernelPath:
    if x.layout is layout:
        return None
    return {"padded": x.like(layout=TILE).is_padded, "wide": tiles_of((1, 1, *x.shape)[-1]) > 32}


@declares(
    "ttnn.to_layout", view=lambda x, layout: x.layout is layout, exact=True, changes_layout=True, path=_to_layout_path
)
def to_layout(x: Spec, layout: Layout) -> Spec:
    dtype = BFLOAT16 if x.dtype.is_block_float and layout is ROW_MAJOR else x.dtype
    return x.like(layout=layout, dtype=dtype)


def _may_stay(x: Spec, memory: Memory | TtnnObject) -> bool:
    return x.memory in (memory, Memory.PICKED, Memory.SHARDED)


@declares("ttnn.to_memory_config", view=_may_stay, exact=True, changes_layout=True)
def to_memory_config(x: Spec, memory: Memory | TtnnObject) -> Spec:
    """Pass `memory` by position."""
    return x.like(memory=memory if isinstance(memory, Memory) else Memory.SHARDED)


@declares("ttnn.clone", exact=True)
def clone(x: Spec) -> Spec:
    refuse_unless(x.layout is TILE or rows_fit(x, 2), _LONG_ROWS)
    require_interleaved(x)
    return x.like()


@declares("ttnn.copy", writes=1, exact=True)
def copy(source: Spec, target: Spec) -> Spec:
    same = (source.shape, source.dtype, source.layout) == (target.shape, target.dtype, target.layout)
    refuse_unless(same, "needs two tensors of one shape, dtype and layout")
    return target.like()


@declares("ttnn.fill_implicit_tile_padding", view=lambda x, value: True, spoils_fill=True, exact=True)
def fill_implicit_tile_padding(x: Spec, value: float) -> Spec:
    """Use `Calls.with_fill`, which leaves the call out where it can."""
    require_tiles(x)
    require_interleaved(x)
    refuse_unless(x.dtype is not FLOAT32, "is reported to be wrong for float32")
    require_dtype(PLAIN_FORMATS, x)
    return x.like(fill=value)


def _keeps_pages(x: Spec, shape: Sequence[int]) -> bool:
    """Whether a reshape leaves every row, or every tile, as it is."""
    (old_height, old_width), (height, width) = (1, 1, *x.shape)[-2:], (1, 1, *shape)[-2:]
    whole_tiles = old_height % TILE_SIZE == 0 and height % TILE_SIZE == 0
    return old_width == width and (x.layout is ROW_MAJOR or old_height == height or whole_tiles)


def reshape_fits(x: Spec, shape: Sequence[int]) -> bool:
    """A row-major reshape holds two old rows and a new one, and twice that if one length divides the other."""
    if x.layout is TILE or _keeps_pages(x, shape):
        return True
    old, new = _row_bytes(x), _row_bytes(x.like(shape=shape))
    return (2 * old + new) * (1 if max(old, new) % min(old, new) else 2) <= _ROWS_IN_L1_BYTES


def _reshape_buffers(x: Spec, shape: Sequence[int]) -> int | None:
    return 0 if _keeps_pages(x, shape) else None


def _reshape_path(x: Spec, shape: Sequence[int]) -> KernelPath:
    if _keeps_pages(x, shape):
        return None
    return {"unaligned rows": x.layout is ROW_MAJOR and any(size % 8 for size in (*x.shape[-1:], *shape[-1:]))}


@declares(
    "ttnn.reshape",
    view=_keeps_pages,
    exact=True,
    path=_reshape_path,
    buffer_bytes=_reshape_buffers,
    priced_as="reorder",
)
def reshape(x: Spec, shape: Sequence[int]) -> Spec:
    same_count = math.prod(shape) == math.prod(x.shape) and min(shape, default=0) >= 0
    refuse_unless(same_count, f"cannot turn {list(x.shape)} into {list(shape)}")
    refuse_unless(not math.prod(shape) or reshape_fits(x, shape), _LONG_ROWS)
    return x.like(shape=shape)


def _moves_only_ones(x: Spec, dims: Sequence[int]) -> bool:
    order = [dim % x.rank for dim in dims if x.shape[dim] != 1]
    return order == sorted(order) and _keeps_pages(x, [x.shape[dim] for dim in dims])


def _permute_path(x: Spec, dims: Sequence[int]) -> KernelPath:
    if _moves_only_ones(x, dims):
        return None
    height, width = (x.rank - dim % x.rank for dim in dims[-2:])
    is_transpose = (height, width) == (1, 2)
    return {
        "transpose": is_transpose,
        "width moves": width != 1 and not is_transpose,
        "height moves": width == 1 and height != 2,
        "rank above 4": x.rank > 4,
    }


@declares("ttnn.permute", view=_moves_only_ones, exact=True, path=_permute_path, priced_as="reorder")
def permute(x: Spec, dims: Sequence[int]) -> Spec:
    axes = [axis_of(x, dim) for dim in dims]
    refuse_unless(sorted(axes) == list(range(x.rank)), "needs each dimension once")
    moves_rows = x.layout is ROW_MAJOR and axes[-1:] == [x.rank - 1] and not _moves_only_ones(x, dims)
    refuse_unless(not moves_rows or rows_fit(x, 2), _LONG_ROWS)
    return x.like(shape=[x.shape[axis] for axis in axes])


def _concat_path(tensors: Sequence[Spec], dim: int) -> KernelPath:
    axes = axes_path(tensors[0], [dim])
    return {**axes, "unaligned": not axes["along batch"] and any(x.shape[dim] % TILE_SIZE for x in tensors)}


@declares("ttnn.concat", view=lambda tensors, dim: len(tensors) == 1, exact=True, path=_concat_path)
def concat(tensors: Sequence[Spec], dim: int) -> Spec:
    first = tensors[0]
    axis = axis_of(first, dim)
    require_interleaved(*tensors)
    kinds = {(resized(x.shape, axis, 0), x.dtype, x.layout) for x in tensors}
    refuse_unless(len(kinds) == 1, "needs one dtype, one layout, and shapes that differ only in `dim`")
    size = sum(x.shape[axis] for x in tensors)
    return _with_short_rows(first.like(memory=Memory.DRAM), resized(first.shape, axis, size))


def _keeps_shape(infer: Any) -> Any:
    """A `view` trait for functions that hand back their operand when they have nothing to do."""
    return lambda x, *args, **kwargs: infer(x, *args, **kwargs).shape == x.shape


def slice_(x: Spec, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None) -> Spec:
    """Pass all by position, with 0 <= start < end <= size."""
    steps = steps or [1] * x.rank
    refuse_unless(x.rank and len(starts) == len(ends) == len(steps) == x.rank, "needs every dimension")
    refuse_unless(min(steps) > 0, "takes no negative step")
    within = all(0 <= a < b <= size for a, b, size in zip(starts, ends, x.shape, strict=True))
    refuse_unless(within, "needs a range that is inside the tensor and not empty")
    require_interleaved(x)
    result = x.like(shape=[len(range(*bounds)) for bounds in zip(starts, ends, steps, strict=True)])
    # A row that starts at a whole tile is copied piece by piece.
    refuse_unless(rows_fit(x) if max(steps) > 1 else starts[-1] % TILE_SIZE == 0 or rows_fit(result, 2), _LONG_ROWS)
    return result


def pad(x: Spec, padding: Sequence[Sequence[int]], value: float) -> Spec:
    """`padding` has a pair (before, after) for each dimension."""
    refuse_unless(x.rank and len(padding) == x.rank, "needs a pair for each dimension")
    refuse_unless(min(map(min, padding)) >= 0, "takes no negative padding")
    refuse_unless(not any(map(any, padding[:-4])), "pads only the last 4 dimensions")
    in_front = any(before for before, _ in padding)
    refuse_unless(x.layout is ROW_MAJOR or not in_front, "pads in front only in row-major layout")
    require_dtype(PLAIN_FORMATS, x)
    refuse_unless(
        x.dtype.is_float or 0 <= value <= 2**24, "passes an integer value through a float and then as unsigned"
    )
    is_packed = x.dtype is FLOAT32 and x.layout is ROW_MAJOR
    refuse_unless(value == 0 or not is_packed, "writes the value of a row-major float32 as two bfloat16 halves")
    require_interleaved(x)
    return _with_short_rows(x, [size + sum(pair) for size, pair in zip(x.shape, padding, strict=True)])


def _with_short_rows(x: Spec, shape: Sequence[int]) -> Spec:
    result = x.like(shape=shape)
    refuse_unless(rows_fit(result), _LONG_ROWS)
    return result


def _stays_in_its_tiles(x: Spec, padding: Sequence[Sequence[int]], value: float) -> bool:
    return pad(x, padding, value).padded_shape == x.padded_shape


def repeat(x: Spec, repeats: Sequence[int]) -> Spec:
    refuse_unless(x.rank and len(repeats) == x.rank, "needs a count for each dimension")
    refuse_unless(min(repeats) > 0, "cannot make an empty tensor")
    require_interleaved(x)
    return _with_short_rows(x, [size * count for size, count in zip(x.shape, repeats, strict=True)])


def expand(x: Spec, shape: Sequence[int]) -> Spec:
    refuse_unless(x.rank and len(shape) == x.rank, "keeps the rank")
    grows = all(old in (1, new) and new > 0 for old, new in zip(x.shape, shape, strict=True))
    refuse_unless(grows, "grows only dimensions of size 1")
    require_interleaved(x)
    return _with_short_rows(x, shape)


def _slice_path(x: Spec, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None) -> KernelPath:
    inner = starts[-2:] if x.layout is TILE else starts[-1:]
    return {"strided": max(steps or [1]) > 1, "unaligned": any(start % TILE_SIZE for start in inner)}


def _pad_path(x: Spec, padding: Sequence[Sequence[int]], value: float) -> KernelPath:
    return {"in front": any(before for before, _ in padding), "along width": any(padding[-1]), "not zero": value}


def _repeat_path(x: Spec, repeats: Sequence[int]) -> KernelPath:
    axes = axes_path(x, [axis for axis, count in enumerate(repeats) if count > 1])
    return {"along width": axes["along width"], "along height": axes["along height"] and x.layout is TILE}


def _expand_path(x: Spec, shape: Sequence[int]) -> KernelPath:
    return _repeat_path(x, [new // old for new, old in zip(shape, x.shape)])


declares("ttnn.slice", view=_keeps_shape(slice_), exact=True, picks_from=0, path=_slice_path)(slice_)
declares("ttnn.pad", view=_stays_in_its_tiles, spoils_fill=True, exact=True, path=_pad_path)(pad)
declares("ttnn.repeat", view=_keeps_shape(repeat), exact=True, path=_repeat_path)(repeat)
declares("ttnn.expand", view=_keeps_shape(expand), exact=True, path=_expand_path)(expand)
