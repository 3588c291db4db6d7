"""`device="emulator"`: a Program on the CPU, with the device's number formats and rules.

`meanings` says what each ttnn function computes, `kernels` how the real kernel rounds on the way, and `core` holds the
rules for tensors that apply to every call.
"""

from tico.devices.ttnn.emulator import meanings, mesh
from tico.devices.ttnn.emulator.core import Emulator
from tico.devices.ttnn.emulator.results import emulated_results, exact_results
from tico.devices.ttnn.emulator.table import EMULATIONS, Fault

__all__ = ["EMULATIONS", "Emulator", "Fault", "emulated_results", "exact_results", "meanings", "mesh"]
