from torch import fx
from torch.export import ExportedProgram

from tico.ir.ops.spatial import nearest_pixels
from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import Constants, arguments, aten, calls, example, finish, insert, replace
from tico.passes.core.resize_ops import GATHER_PIXELS, RESIZE, UPSAMPLES, picked_pixels

_INDEXES = (aten.index.Tensor, aten._unsafe_index.Tensor)


def _indexed_pixels(node: fx.Node, constants: Constants) -> tuple[list[int], list[int]] | None:
    """The rows and columns of `x[:, :, rows[:, None], columns]`, which is what upsampling decomposes to."""
    x, indices = arguments(node)
    sizes = example(x).shape[2:]
    if len(sizes) != 2 or [index is None for index in indices] != [True, True, False, False]:
        return None
    rows, columns = map(constants, indices[2:])
    if (
        rows is None
        or columns is None
        or rows.shape[1:] != (1,)
        or columns.shape[:-1] not in ((), (1,))
        or not columns.ndim
    ):
        return None
    pixels = rows.flatten().tolist(), columns.flatten().tolist()
    for picks, size in zip(pixels, sizes):
        if not isinstance(size, int) or not picks or not all(type(i) is int and 0 <= i < size for i in picks):
            return None
    return pixels


def _replacement(node: fx.Node, pixels: tuple[list[int], list[int]]) -> fx.Node:
    x = node.args[0]
    for half_pixel_centers in (False, True) if example(x).is_floating_point() else ():
        sides = zip(example(x).shape[2:], pixels)
        if all(picks == nearest_pixels(old, len(picks), False, half_pixel_centers) for old, picks in sides):
            return insert(node, RESIZE, x, [len(picks) for picks in pixels], half_pixel_centers)
    return insert(node, GATHER_PIXELS, x, *pixels)


@registry.register
class LowerToResizeNearestNeighbor(PassBase):
    """Turn nearest upsampling, or the indexing that it decomposes to, into Circle's RESIZE_NEAREST_NEIGHBOR.

    Circle derives its scale from the two sizes, while PyTorch may use a given factor. Where they would pick
    different pixels, it becomes a gather of exactly PyTorch's.

    Before: y = upsample_nearest2d(x: [1, 3, 4, 4], scale_factors=[2, 2])
    After:  y = tico.resize_nearest_neighbor(x, [8, 8], half_pixel_centers=False)
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        constants, replacements = Constants(exported_program), {}
        for node in calls(exported_program, (*UPSAMPLES, *_INDEXES)):
            pixels = picked_pixels(node) if node.target in UPSAMPLES else _indexed_pixels(node, constants)
            if pixels is not None:
                replacements[node] = _replacement(node, pixels)
        replace(exported_program, replacements)
        return finish(exported_program, bool(replacements))
