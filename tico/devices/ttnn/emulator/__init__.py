"""`device="emulator"`: a Program on the CPU, with the device's number formats and rules.

Each ttnn function has its meaning in the file of its family, as a function of torch tensors. `core` does the rest.
"""

from tico.devices.ttnn.emulator import mesh
from tico.devices.ttnn.emulator.core import Emulator
from tico.devices.ttnn.emulator.meanings import (
    attention,
    conv,
    decoding,
    elementwise,
    matmul,
    movement,
    norm,
    reduction,
)
from tico.devices.ttnn.emulator.results import emulated_results, exact_results
from tico.devices.ttnn.emulator.table import EMULATIONS, Fault

__all__ = [
    "EMULATIONS",
    "Emulator",
    "Fault",
    "attention",
    "conv",
    "decoding",
    "elementwise",
    "emulated_results",
    "exact_results",
    "matmul",
    "mesh",
    "movement",
    "norm",
    "reduction",
]
