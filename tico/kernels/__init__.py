"""Each operator on the CPU, with torch. A kernel never writes to an operand, and may return a view of one."""

from tico.kernels import control, elementwise, experts, indexing, movement, network, recurrent, reduction, spatial  # noqa: F401 (register)
from tico.kernels.registry import KERNELS, bind, run_node

__all__ = ["KERNELS", "bind", "run_node"]
