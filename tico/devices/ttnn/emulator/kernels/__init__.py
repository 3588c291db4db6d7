"""How ttnn's kernels compute, where that loses more than one rounding of the result. docs/emulator.md has the account.

`engine` is the arithmetic of a Tensix core. The other files follow each kernel's steps in that arithmetic.
"""

from tico.devices.ttnn.emulator.kernels import attention, elementwise, products, rows
from tico.devices.ttnn.emulator.kernels.table import kernel_of

__all__ = ["attention", "elementwise", "kernel_of", "products", "rows"]
