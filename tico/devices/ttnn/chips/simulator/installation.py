"""From the two folders that the user names to the files and variables with which ttnn runs on ttsim."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from tico.devices.backend import Options
from tico.devices.ttnn.chips.boards import BOARDS
from tico.devices.ttnn.chips.chip import WITHOUT_DEBUGGING, ttnn_directory
from tico.devices.ttnn.chips.sfpi import compiling_variables
from tico.errors import DeviceError, InputError

VARIABLE = "TT_EXPORT_TTSIM"
RELEASES = "https://github.com/tenstorrent/ttsim/releases"


@dataclass(frozen=True)
class Build:
    """One of ttsim's libraries."""

    library: str
    soc_descriptor: str


BUILDS = {
    ("wormhole", 1): Build("libttsim_wh.so", "wormhole_b0_80_arch.yaml"),
    ("wormhole", 2): Build("libttsim_wh_x2.so", "wormhole_b0_80_arch.yaml"),
    ("blackhole", 1): Build("libttsim_bh.so", "blackhole_140_arch.yaml"),
}


def find_library(build: Build) -> Path:
    named = os.environ.get(VARIABLE)
    advice = f"Download {build.library} from {RELEASES}, and set {VARIABLE} to its folder."
    if not named:
        raise DeviceError(f"{VARIABLE} is not set, so there is no simulator. {advice}")
    folder = Path(named).expanduser().absolute()
    if folder.is_file():
        raise DeviceError(f"{VARIABLE} names the file {folder}. Set it to the folder, {folder.parent}.")
    if not (folder / build.library).is_file():
        raise DeviceError(f"{VARIABLE} names {folder}, which has no {build.library}. {advice}")
    return folder / build.library


def simulator_environment(options: Options, scratch: Path) -> dict[str, str]:
    """For a process whose ttnn is to open the simulator. It holds for as long as `scratch` exists."""
    board = options.target.arch, options.chips
    if board not in BUILDS or (options.mesh or (1,))[0] != 1:
        raise InputError(
            'The only mesh that the simulator has is (1, 2), of Wormholes. Use that, or device="emulator".'
        )
    if options.trace and options.chips > 1:
        raise InputError('The simulator has no traces on a mesh. Leave one of the two out, or use device="emulator".')
    build, package = BUILDS[board], ttnn_directory("simulator")
    # ttnn looks for the descriptors beside the library, and the user's folder holds the libraries of several chips.
    library = shutil.copyfile(find_library(build), scratch / build.library)
    shutil.copyfile(package / "tt_metal/soc_descriptors" / build.soc_descriptor, scratch / "soc_descriptor.yaml")
    rows, columns = options.target.grid
    variables = {
        **compiling_variables(package, scratch),
        **WITHOUT_DEBUGGING,
        "TT_METAL_SIMULATOR": str(library),
        "TT_METAL_DISABLE_SFPLOADMACRO": "1",  # an instruction that ttsim lacks
        # ttnn picks shards and blocks by the grid, and without dispatch cores it would have more than a card has.
        "TT_METAL_CORE_GRID_OVERRIDE_TODEPRECATE": f"{columns - 1},{rows - 1}",
        "TT_METAL_LOGS_PATH": str(scratch / "logs"),
        "TT_LOGGER_LEVEL": os.environ.get("TT_LOGGER_LEVEL", "off"),
    }
    if not options.trace:  # only traces need the dispatch cores, which are slow to simulate
        variables["TT_METAL_SLOW_DISPATCH_MODE"] = "1"
    if options.chips > 1:
        (scratch / "cluster_descriptor.yaml").write_text(BOARDS[board].cluster_description())
        variables["TTSIM_ETH_FW_ROUTING"] = "0"
    others = ("TT_METAL_MOCK_CLUSTER_DESC_PATH", "TT_METAL_SLOW_DISPATCH_MODE", "TT_VISIBLE_DEVICES")
    return {key: value for key, value in os.environ.items() if key not in others} | variables
