"""Matrix products, accumulated in float32 as the compute configs of our Programs ask."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tico.lowering.specs import Symbol
from tico.runtime.emulator.elementwise import activated
from tico.runtime.emulator.table import emulates


@emulates("ttnn.matmul")
@emulates("ttnn.linear")
def linear(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: Symbol | None = None,
    **configs: Any,
) -> Tensor:
    product = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    return activated(product if bias is None else product.add_(bias), activation)
