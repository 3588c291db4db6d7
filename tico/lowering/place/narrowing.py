"""In `fast`, what one product hands to others is kept in block floats, which halves it.

Only the hidden values of a feed-forward block are of this sort. A residual stream has a few very large channels, whose
neighbours would lose their digits to the shared exponent.
"""

from __future__ import annotations

from dataclasses import replace

from tico.lowering.select.formats import FAST_COMPUTE
from tico.program.specs import BFLOAT8_B, TILE_SIZE, DataType
from tico.program.steps import Call, Program


def narrow_hidden_values(program: Program) -> None:
    readers = program.readers()
    for call in filter(_is_fast_product, program.calls):
        (result,) = call.results
        products = [step for step in readers[result] if isinstance(step, Call) and _is_fast_product(step)]
        is_hidden = products == readers[result] and all(result not in step.operands[1:] for step in products)
        if is_hidden and result.shape[-1] % TILE_SIZE == 0:
            for reader in products:
                _give(reader, reader.results[0].dtype)
            _give(call, BFLOAT8_B)


def _is_fast_product(call: Call) -> bool:
    is_placed_product = call.function == "ttnn.linear" and "program_config" in call.kwargs
    return is_placed_product and call.kwargs["compute_kernel_config"] == FAST_COMPUTE


def _give(call: Call, dtype: DataType) -> None:
    """Unless it is told otherwise, a product's result has the format of its first operand."""
    call.kwargs["dtype"] = dtype
    call.results[0].spec = replace(call.results[0].spec, dtype=dtype)
