from functools import partial

from torch import fx
from torch.export import ExportedProgram

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import aten, calls, example, finish, insert, is_functional, replace


def _complex_operand(square: fx.Node) -> fx.Node | None:
    magnitude, *exponent = square.args
    is_square = all(isinstance(number, int | float) and number == 2 for number in exponent)
    if not is_square or not isinstance(magnitude, fx.Node) or magnitude.target is not aten.abs.default:
        return None
    (z,) = magnitude.all_input_nodes
    return z if example(z).is_complex() else None


def _power(square: fx.Node, z: fx.Node) -> fx.Node:
    emit = partial(insert, square)
    parts = (emit(part, z) for part in (aten.real.default, aten.imag.default))
    return emit(aten.add.Tensor, *(emit(aten.mul.Tensor, part, part) for part in parts))


@registry.register
class SquareMagnitudes(PassBase):
    """Compute a power spectrum without the root, which takes a dozen operators to keep from overflowing.

    Before: y = abs(z) ** 2
    After:  y = z.real * z.real + z.imag * z.imag
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        squares = calls(exported_program, (aten.pow.Tensor_Scalar, aten.square.default))
        found = {square: z for square in squares if (z := _complex_operand(square))}
        if not found or not is_functional(exported_program):
            return PassResult(modified=False)
        replace(exported_program, {square: _power(square, z) for square, z in found.items()})
        return finish(exported_program, True)
