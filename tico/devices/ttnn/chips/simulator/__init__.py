"""`device="simulator"`: ttnn's real kernels on ttsim, Tenstorrent's simulator of its chips.

ttsim ends its process on any error, so ttnn runs in a child process. `installation` lays out the files that ttnn
needs, `worker` is the child, `channel` carries requests to it, and `device` is the Device that makes them.
"""

from tico.devices.ttnn.chips.simulator.device import Simulator, open_simulator

__all__ = ["Simulator", "open_simulator"]
