"""Matrix products, accumulated in float32 as the compute configs of our Programs ask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tico.devices.ttnn.emulator.meanings.elementwise import activated
from tico.devices.ttnn.emulator.table import Fault, emulates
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


@emulates("ttnn.sparse_matmul")
def sparse_matmul(
    a: Tensor,
    b: Tensor,
    *,
    sparsity: Tensor,
    indices: Tensor | None = None,
    is_input_a_sparse: bool = False,
    multiply: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
    **configs: Any,
) -> Tensor:
    if indices is None:
        matrices = [place if is_used else None for place, is_used in enumerate(sparsity.flatten().tolist())]
    else:
        matrices = indices.flatten().tolist()
    result = a.new_zeros(1, len(matrices), a.shape[2], b.shape[3])
    for place, matrix in enumerate(matrices):
        if matrix is not None:
            if not 0 <= matrix < b.shape[1]:
                raise Fault(f"the index {matrix} is outside a stack of {b.shape[1]} matrices")
            result[0, place] = multiply(a[0, place if is_input_a_sparse else 0], b[0, matrix])
    return result if is_input_a_sparse else result[None, None]
