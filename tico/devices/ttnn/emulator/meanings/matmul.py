"""Matrix products, accumulated in float32 as the compute configs of our Programs ask."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tico.devices.ttnn.emulator.meanings.elementwise import activated
from tico.devices.ttnn.emulator.table import emulates
from tico.program.calls.matmul import fused_activation


@emulates("ttnn.matmul")
@emulates("ttnn.linear")
def linear(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    **configs: Any,
) -> Tensor:
    product = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    return activated(product if bias is None else product.add_(bias), fused_activation(**configs))
