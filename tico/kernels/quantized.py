"""The kernel that turns stored integers into weights."""

from torch import Tensor

from tico.ir import ops
from tico.kernels.registry import kernel


@kernel(ops.DEQUANTIZE)
def dequantize(codes: Tensor, scales: Tensor, *, zero_point: int, bits: int) -> Tensor:
    numbers = codes.float()
    return (numbers.sub_(zero_point) if zero_point else numbers).mul_(scales)
