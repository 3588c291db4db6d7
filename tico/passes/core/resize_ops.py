"""The two operators that nearest upsampling becomes, and which pixels PyTorch's own upsampling picks."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from tico.ir.ops.spatial import nearest_pixels
from tico.passes.core.editing import arguments, aten, example

UPSAMPLES = (
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest2d.default,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact2d.default,
)

_library = torch.library.Library("tico", "DEF")
_library.define("resize_nearest_neighbor(Tensor x, int[] size, bool half_pixel_centers) -> Tensor")
_library.define("gather_pixels(Tensor x, int[] rows, int[] columns) -> Tensor")


def _gather_pixels(x: Tensor, rows: Sequence[int], columns: Sequence[int]) -> Tensor:
    return x.index_select(2, torch.tensor(rows)).index_select(3, torch.tensor(columns))


def _resize(x: Tensor, size: Sequence[int], half_pixel_centers: bool) -> Tensor:
    return _gather_pixels(
        x, *(nearest_pixels(old, new, False, half_pixel_centers) for old, new in zip(x.shape[2:], size))
    )


_library.impl("resize_nearest_neighbor", _resize, "CPU")
_library.impl("gather_pixels", _gather_pixels, "CPU")
_library.impl("resize_nearest_neighbor", lambda x, size, _: x.new_empty(*x.shape[:2], *size), "Meta")
_library.impl("gather_pixels", lambda x, rows, columns: x.new_empty(*x.shape[:2], len(rows), len(columns)), "Meta")

RESIZE = torch.ops.tico.resize_nearest_neighbor.default
GATHER_PIXELS = torch.ops.tico.gather_pixels.default


def picked_pixels(upsample: fx.Node) -> tuple[list[int], list[int]] | None:
    """The rows and the columns that an upsampling of a fixed size reads, found by letting PyTorch run it.

    Its kernels round in different ways, and it chooses among them by size and memory format.
    """
    x, *rest = fx.map_arg(arguments(upsample), example)
    sizes = [*x.shape[2:], *example(upsample).shape[2:]]
    if not all(isinstance(size, int) for size in sizes) or len(upsample.all_input_nodes) > 1:
        return None
    channels_last = isinstance(x.numel(), int) and x.shape[1] > 3 and x.is_contiguous(memory_format=torch.channels_last)
    grid = torch.stack(torch.meshgrid(torch.arange(sizes[0]), torch.arange(sizes[1]), indexing="ij"))[None].float()
    if channels_last:
        grid = grid.repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last)
    picked = upsample.target(grid, *rest)[0].long()  # type: ignore[operator]
    return picked[0, :, 0].tolist(), picked[1, 0].tolist()
