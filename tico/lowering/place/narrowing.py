"""In `fast`, what one product hands to others is kept in block floats, which halves it.

Those are the hidden values of a feed-forward block, and the queries, keys and values with what attention makes of them.
A residual stream has a few very large channels, whose neighbours would lose their digits to the shared exponent.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tico.lowering.select.formats import FAST_COMPUTE
from tico.program.specs import BFLOAT8_B, TILE_SIZE
from tico.program.steps import Call, DeviceTensor, Program, Step, Tensor

_ATTENTION = "ttnn.transformer.scaled_dot_product_attention"
_MOVES_OF_HEADS = "ttnn.transformer.split_query_key_value_and_split_heads", "ttnn.transformer.concatenate_heads"


def narrow_hidden_values(program: Program) -> None:
    readers = program.readers()
    for call in filter(_is_fast_product, program.calls):
        hidden = _on_the_way_to_products(call.results[0], readers) if call.results[0].shape[-1] % TILE_SIZE == 0 else []
        # Unless it is told otherwise, a product's result has the format of its first operand.
        for reader in (
            step for x in hidden for step in readers[x] if isinstance(step, Call) and _is_fast_product(step)
        ):
            reader.kwargs["dtype"] = reader.results[0].dtype
        for x in hidden:
            call.kwargs["dtype"], x.spec = BFLOAT8_B, replace(x.spec, dtype=BFLOAT8_B)


def _on_the_way_to_products(first: DeviceTensor, readers: Mapping[Tensor, list[Step]]) -> list[DeviceTensor]:
    """`first` and what is made of it, if all of that ends as the first operand of fast products. Otherwise nothing."""
    found = [first]
    for x in found:
        for step in readers[x]:
            if not isinstance(step, Call):
                return []
            if step.function in _MOVES_OF_HEADS or (_is_fast_attention(step) and set(step.args) <= set(found)):
                found += [result for result in step.results if result not in found]
            elif not _is_fast_product(step) or x in step.operands[1:]:
                return []
    return found


def _is_fast_product(call: Call) -> bool:
    is_placed_product = call.function == "ttnn.linear" and "program_config" in call.kwargs
    return is_placed_product and call.kwargs["compute_kernel_config"] == FAST_COMPUTE


def _is_fast_attention(call: Call) -> bool:
    return call.function == _ATTENTION and call.kwargs["compute_kernel_config"] == FAST_COMPUTE
