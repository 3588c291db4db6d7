"""Each operator on the CPU, with torch. A kernel never writes to an operand, and may return a view of one."""

# ruff: noqa: F401 (they register)
from tico.kernels import (
    control,
    elementwise,
    experts,
    indexing,
    movement,
    network,
    paged,
    quantized,
    recurrent,
    reduction,
    spatial,
)
from tico.kernels.registry import KERNELS, bind, run_node

__all__ = ["KERNELS", "bind", "run_node"]
