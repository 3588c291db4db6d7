"""`device="ttnn"`: a card, or the simulator that TT_METAL_SIMULATOR names."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from tico.errors import DeviceError
from tico.runtime.backend import Options
from tico.runtime.ttnn_device import TtnnDevice, shared_device, ttnn_directory
from tico.runtime.ttnn_mesh import TtnnMesh

_DRIVER_NODES = Path("/dev/tenstorrent")


def card_present() -> bool:
    """Whether the driver shows a card and ttnn is installed. Imports nothing and opens nothing."""
    return any(_DRIVER_NODES.glob("[0-9]*")) and importlib.util.find_spec("ttnn") is not None


def open_card(options: Options) -> TtnnDevice:
    ttnn_directory("ttnn")
    simulated = bool(os.environ.get("TT_METAL_SIMULATOR"))
    if os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH"):
        raise DeviceError(
            "TT_METAL_MOCK_CLUSTER_DESC_PATH is set, so ttnn would compute nothing and return zeros. "
            'Unset it to use a card, or use device="mock".'
        )
    if not simulated and not card_present():
        raise DeviceError(
            f"No Tenstorrent card was found: {_DRIVER_NODES} lists none. A card needs Tenstorrent's driver (tt-kmd) "
            "and its kernel compiler (SFPI) installed; TT_METAL_SIMULATOR names a simulator instead. "
            'Without either, device="emulator" gives numbers and device="mock" checks the model with the real ttnn.'
        )
    can_trace = not os.environ.get("TT_METAL_SLOW_DISPATCH_MODE")
    if options.trace and not can_trace:
        raise DeviceError("ttnn has no traces with TT_METAL_SLOW_DISPATCH_MODE set. Run without trace=True.")
    kind, mesh = TtnnDevice if options.chips == 1 else TtnnMesh, options.mesh or (1, 1)
    device = shared_device("ttnn", lambda: kind("ttnn", {}, can_trace=can_trace, mesh=mesh), mesh)
    if options.arch not in (None, device.arch):
        device.close()
        raise DeviceError(f"arch={options.arch!r} was asked for, but the chip is a {device.arch}. Leave arch out.")
    return device
