"""The `cpu` device: the Graph in its own dtypes, with torch kernels.

On a Graph's first call, `fast` rewrites it, picks a kernel for each node, and decides which results overwrite an
operand. Those choices depend on shapes and on the kind of processor, never on timing, so results are repeatable.
"""

from tico.devices.cpu.runner import CpuBackend

__all__ = ["CpuBackend"]
