"""A matrix times one row, as in decoding, where the time goes into reading the matrix.

On AMD without AVX-512, MKL reads it faster than oneDNN if its longer side is contiguous. But MKL then uses one thread,
so the product is split into a batch, which torch spreads over all threads.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tico.devices.cpu.kernels import onednn
from tico.devices.cpu.weights import dense_copy

_LEAST_WEIGHTS = 1 << 16
_MOST_PARTS = 8
"""More threads do not help: this product is limited by memory bandwidth."""


def suits(rows: int, weights: int) -> bool:
    return rows == 1 and weights >= _LEAST_WEIGHTS and onednn.multiplies_faster() and not onednn.has_avx512()


def lengthwise(weight: Tensor) -> Tensor:
    """[O, I] as it is or transposed, whichever has the longer rows."""
    return weight.t() if weight.shape[0] > weight.shape[1] else weight


def laid_lengthwise(weight: Tensor) -> Tensor:
    """A copy of the same shape, whose longer side is contiguous."""
    return dense_copy(weight.t()).t() if weight.shape[0] > weight.shape[1] else dense_copy(weight)


def kernel(matrix: Tensor, bias: Tensor | None, inputs: int, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """`matrix` is contiguous and lengthwise. A row has `inputs` numbers, and the result has `shape`."""
    count, length = matrix.shape
    parts = max(n for n in range(1, min(torch.get_num_threads(), _MOST_PARTS) + 1) if count % n == 0)
    pieces = matrix.view(parts, count // parts, length)

    if length == inputs:  # each part makes some of the outputs
        pieces = pieces.mT

        def product(x: Tensor) -> Tensor:
            return torch.bmm(x.reshape(1, 1, -1).expand(parts, 1, -1), pieces).view(shape)
    else:  # each part takes some of the inputs

        def product(x: Tensor) -> Tensor:
            partial = torch.bmm(x.reshape(parts, 1, -1), pieces)
            return (partial if parts == 1 else partial.sum(0)).view(shape)

    return product if bias is None else lambda x: product(x).add_(bias)
