import sys

from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import Constants, arguments, aten, calls, example, finish, insert, replace, static_shape


def _one_index(node: fx.Node, constants: Constants) -> int | None:
    x, dim, index = arguments(node)
    if node.target is aten.index_select.default:
        indices = constants(index)
        index = int(indices) if indices is not None and indices.numel() == 1 else None
    shape = example(x).shape
    if not isinstance(index, int) or not shape:
        return None
    # A slice would quietly clamp an index that is out of range.
    return index if statically_known_true(shape[dim] > max(index, -index - 1)) else None


def _without_dim(select: fx.Node, sliced: fx.Node, dim: int) -> fx.Node:
    shape = static_shape(select)
    if shape is None:
        return insert(select, aten.squeeze.dim, sliced, dim)
    return insert(select, aten.reshape.default, sliced, list(shape))


@registry.register
class LowerToSlice(PassBase):
    """Turn the picking of one index into a slice, and a reshape where the dimension goes.

    Before: y = select(x: [3, 5], 1, -1)
    After:  y = reshape(slice(x, 1, -1, end), [3])
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        picks = calls(exported_program, (aten.select.int, aten.select_copy.int, aten.index_select.default))
        constants, replacements = Constants(exported_program), {}
        for node in picks:
            if (index := _one_index(node, constants)) is None:
                continue
            x, dim, _ = arguments(node)
            result = insert(node, aten.slice.Tensor, x, dim, index, sys.maxsize if index == -1 else index + 1)
            if node.target is not aten.index_select.default:
                result = _without_dim(node, result, dim)
            replacements[node] = result
        replace(exported_program, replacements)
        return finish(exported_program, bool(replacements))
