"""Where each kernel changes its way of working with the sizes of its operands.

A function here has the arguments of the call, with a Spec for each tensor. It names each branch that ttnn may take,
and says whether this call takes it. It returns None for a call that launches no kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tico.lowering.calls import FUNCTIONS
from tico.lowering.specs import ROW_MAJOR, TILE, TILE_SIZE, Layout, Spec, Symbol

Path = dict[str, Any] | None
F = TypeVar("F", bound=Callable[..., Path])

PATHS: dict[str, Callable[..., Path]] = dict.fromkeys(FUNCTIONS, lambda *args, **kwargs: {})

_NARROW = 8
"""ttnn spreads a product over a line of cores once one side of its result is this many times the other."""
_DESTINATION_TILES = 4
"""The destination register holds this many tiles when it accumulates in float32, and otherwise twice as many."""


def _path(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            (full,) = (full for full in FUNCTIONS if full.rpartition(".")[2] == name)
            PATHS[full] = function
        return function

    return register


def _tiles(size: int) -> int:
    return math.ceil(size / TILE_SIZE)


def _matrix(x: Spec) -> tuple[int, ...]:
    return (1, 1, *x.shape)[-2:]


def _axes(x: Spec, dims: Sequence[int]) -> dict[str, bool]:
    """Tiles hold the last two axes, so each of those has kernels of its own."""
    back = {x.rank - dim % x.rank for dim in dims}
    return {"along width": 1 in back, "along height": 2 in back, "along batch": bool(back - {1, 2})}


def _elementwise(*operands: Any, **options: Any) -> Path:
    matrices = [_matrix(x) for x in operands if isinstance(x, Spec)]
    height, width = map(max, zip(*matrices))
    names = {(True, False): "a row", (False, True): "a column", (True, True): "one element"}
    spread = (names.get((rows < height, columns < width)) for rows, columns in matrices)
    return {f"operand {place} is {name}": name for place, name in enumerate(spread)}


PATHS.update({name: _elementwise for name, function in FUNCTIONS.items() if function.elementwise})


@_path("pow")
def _power(base: Spec, exponent: Spec | float) -> Path:
    if isinstance(exponent, Spec):
        return _elementwise(base, exponent)
    return {"whole exponent": exponent == int(exponent), "negative exponent": exponent < 0}


@_path("to_layout")
def _to_layout(x: Spec, layout: Layout) -> Path:
    if x.layout is layout:
        return None
    return {"padded": x.like(layout=TILE).is_padded, "wide": _tiles(_matrix(x)[1]) > 32}


@_path("reshape")
def _reshape(x: Spec, shape: Sequence[int]) -> Path:
    if FUNCTIONS["ttnn.reshape"].is_view((x, shape), {}):
        return None
    return {"unaligned rows": x.layout is ROW_MAJOR and any(size % 8 for size in (*x.shape[-1:], *shape[-1:]))}


@_path("permute")
def _permute(x: Spec, dims: Sequence[int]) -> Path:
    if FUNCTIONS["ttnn.permute"].is_view((x, dims), {}):
        return None
    height, width = (x.rank - dim % x.rank for dim in dims[-2:])
    is_transpose = (height, width) == (1, 2)
    return {
        "transpose": is_transpose,
        "width moves": width != 1 and not is_transpose,
        "height moves": width == 1 and height != 2,
        "rank above 4": x.rank > 4,
    }


@_path("concat")
def _concat(tensors: Sequence[Spec], dim: int) -> Path:
    axes = _axes(tensors[0], [dim])
    return {**axes, "unaligned": not axes["along batch"] and any(x.shape[dim] % TILE_SIZE for x in tensors)}


@_path("slice")
def _slice(x: Spec, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None) -> Path:
    inner = starts[-2:] if x.layout is TILE else starts[-1:]
    return {"strided": max(steps or [1]) > 1, "unaligned": any(start % TILE_SIZE for start in inner)}


@_path("pad")
def _pad(x: Spec, padding: Sequence[Sequence[int]], value: float) -> Path:
    return {"in front": any(before for before, _ in padding), "along width": any(padding[-1]), "not zero": value}


@_path("repeat")
def _repeat(x: Spec, repeats: Sequence[int]) -> Path:
    axes = _axes(x, [axis for axis, count in enumerate(repeats) if count > 1])
    return {"along width": axes["along width"], "along height": axes["along height"] and x.layout is TILE}


@_path("expand")
def _expand(x: Spec, shape: Sequence[int]) -> Path:
    return _repeat(x, [new // old for new, old in zip(shape, x.shape)])


@_path("embedding")
def _embedding(indices: Spec, table: Spec, *, layout: Layout = ROW_MAJOR) -> Path:
    is_fused = layout is TILE and indices.shape[-1] % TILE_SIZE == table.shape[-1] % TILE_SIZE == 0
    return {"tilizes as it reads": is_fused}


@_path("gather")
def _gather(x: Spec, dim: int, index: Spec) -> Path:
    return {**_axes(x, [dim]), "row over several cores": _tiles(max(x.shape[dim], index.shape[dim])) > 60}


@_path("sum", "mean", "max", "min")
def _reduction(x: Spec, dim: int | Sequence[int], *args: Any, **options: Any) -> Path:
    dims = [each for each in ([dim] if isinstance(dim, int) else dim) if x.shape[each] > 1]
    return _axes(x, dims) if dims else None


@_path("cumsum")
def _cumsum(x: Spec, dim: int) -> Path:
    return _axes(x, [dim])


@_path("sort")
def _sort(x: Spec, dim: int = -1, **options: Any) -> Path:
    return {"row over several cores": _tiles(x.shape[dim]) > 64}


@_path("matmul", "linear")
def _product(a: Spec, b: Spec, *, transpose_a: bool = False, transpose_b: bool = False, **options: Any) -> Path:
    rows, inner = reversed(a.shape[-2:]) if transpose_a else a.shape[-2:]
    height, width = math.prod(a.shape[:-2]) * _tiles(rows), _tiles(b.shape[-2 if transpose_b else -1])
    is_batched = math.prod(b.shape[:-2]) > 1
    is_narrow = not is_batched and (min(height, width) == 1 or max(height, width) > _NARROW * min(height, width))
    return {
        "a matrix for each item": is_batched,
        "wide": is_narrow and width >= height,
        "tall": is_narrow and width < height,
        "partial sums": _tiles(inner) > 2,
    }


@_path("layer_norm", "rms_norm")
def _norm(x: Spec, **options: Any) -> Path:
    """ttnn goes over a row in several passes once its buffers outgrow L1, which no row of 64 tiles makes them do."""
    tiles = _tiles(x.shape[-1])
    return {"padded row": x.shape[-1] % TILE_SIZE, "long row": 64 < tiles <= 256, "row beyond L1": tiles > 256}


@_path("softmax")
def _softmax(x: Spec, dim: int = -1, **options: Any) -> Path:
    return {**_axes(x, [dim]), **(_norm(x) or {})}


def _head(x: Spec) -> dict[str, bool]:
    """A head that outgrows the destination register is computed in blocks, which need not divide it."""
    tiles = _tiles(x.shape[3])
    return {f"head of {tiles} tiles": tiles > _DESTINATION_TILES}


@_path("scaled_dot_product_attention")
def _attention(q: Spec, k: Spec, v: Spec, *, program_config: Symbol | None = None, **options: Any) -> Path:
    chunk = program_config.option("k_chunk_size") if program_config else TILE_SIZE
    return {
        "padded keys": k.shape[2] % TILE_SIZE,
        "several chunks": k.shape[2] > chunk,
        **_head(q),
    }


@_path("scaled_dot_product_attention_decode")
def _decode(q: Spec, k: Spec, v: Spec, *, program_config: Symbol | None = None, **options: Any) -> Path:
    chunk = program_config.option("k_chunk_size") if program_config else TILE_SIZE
    return {
        "several chunks": k.shape[2] > chunk,
        "half a tile of heads": q.shape[2] <= TILE_SIZE // 2,
        "two tiles of heads": q.shape[2] > TILE_SIZE,
        **_head(q),
    }


@_path("rotary_embedding_hf")
def _rotary(x: Spec, cos: Spec, sin: Spec, **options: Any) -> Path:
    return {"head of one tile": x.shape[3] == TILE_SIZE, **_head(x)}


@_path("conv2d")
def _convolution(
    *,
    in_channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    **options: Any,
) -> Path:
    return {
        "as a product": max(*kernel_size, *stride) == 1,
        "dilated": dilation[1] > 1,
        "few channels": in_channels <= TILE_SIZE // 2,
    }


@_path("max_pool2d", "avg_pool2d")
def _pool(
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
) -> Path:
    return {
        "window beyond a tile": math.prod(kernel) > TILE_SIZE,
        "channels beyond the destination": _tiles(channels) > _DESTINATION_TILES,
        "padded channels": channels % TILE_SIZE,
        "padded image": any(padding),
    }
