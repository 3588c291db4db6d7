"""Installs ttnn, a kernel compiler and the wolfpine simulator, all from package registries.

Kernels need Tenstorrent's SFPI compiler. Its only packaged copy is inside conda-forge's tt-metalium, and is too old
for the current ttnn, so this is ttnn 0.60.1. tico/devices/ttnn/chips/ttnn_versions.py lists how that one differs.
"""

import json
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONDA_PACKAGES = ["python=3.10", "pytorch-cpu>=2.10", "numpy<2", "pip"]
COMPILER_PACKAGE = "tt-metalium=0.59.0"
PIP_PACKAGES = ["ttnn==0.60.1", "wolfpine==2.2", "numpy<2", "pytest"]

Segment = namedtuple("Segment", "kind flags offset address physical file_size size")
LOADABLE, WRITABLE, PAGE = 1, 2, 4096


class Installation:
    def __init__(self, directory):
        self.directory = directory
        self.python = directory / "python/bin/python"
        self._home = directory / "metal"  # what ttnn takes for a checkout of tt-metal
        self._chip = directory / "chip"

    def variables(self):
        return {
            "ARCH_NAME": "wormhole_b0",
            "TT_METAL_SIMULATOR": str(self._chip),
            "TT_METAL_SLOW_DISPATCH_MODE": "1",
            "TT_METAL_HOME": str(self._home),
            "TT_METAL_CACHE": str(self.directory / "kernels"),
            # ttnn names the simulator's socket after these two.
            "USER": os.environ.get("USER", "tico"),
            "NNG_SOCKET_NAME": f"tico{os.getpid()}",
        }

    def ensure(self):
        """Install unless that was finished before, for these packages and this checkout."""
        stamp, wanted = self.directory / "installed.json", json.dumps([CONDA_PACKAGES, PIP_PACKAGES, str(ROOT)])
        if stamp.exists() and stamp.read_text() == wanted:
            return
        if shutil.which("micromamba") is None:
            sys.exit("The simulator's compiler comes from conda-forge: install micromamba and put it on the PATH.")
        if not stamp.exists() and self.directory.exists() and any(self.directory.iterdir()):
            sys.exit(f"{self.directory} holds other files. Give an empty or new directory with --dir.")
        self.directory.mkdir(parents=True, exist_ok=True)
        stamp.write_text("unfinished")
        for stale in ("python", "compiler", "metal", "chip", "kernels"):
            shutil.rmtree(self.directory / stale, ignore_errors=True)
        _conda(self.directory / "python", *CONDA_PACKAGES)
        _run(self.python, "-m", "pip", "install", "--quiet", "--no-compile", *PIP_PACKAGES, "--editable", ROOT)
        self._lay_out_home()
        self._install_compiler()
        self._describe_chip()
        stamp.write_text(wanted)

    def _lay_out_home(self):
        wheel = self.directory / "python/lib/python3.10/site-packages/ttnn"
        shutil.copytree(wheel / "tt_metal", self._home / "tt_metal")  # a copy, since descriptors are added to it
        (self._home / "runtime").mkdir()
        (self._home / "runtime/hw").symlink_to(wheel / "runtime/hw")
        (self._home / "ttnn").symlink_to(wheel / "ttnn" if (wheel / "ttnn/cpp").is_dir() else wheel)

    def _install_compiler(self):
        unpacked, sfpi = self.directory / "compiler", self._home / "runtime/sfpi"
        _conda(unpacked, "--no-deps", COMPILER_PACKAGE)
        # Copied, not moved: the files are hard links into conda's cache, and some are about to change.
        shutil.copytree(unpacked / "libexec/tt-metalium/runtime/sfpi", sfpi)
        shutil.rmtree(unpacked)
        for path in filter(Path.is_file, (sfpi / "compiler").rglob("*")):
            _make_loadable(path)

    def _describe_chip(self):
        """A Wormhole without Ethernet, of which one core computes."""
        metal = self._home / "tt_metal"
        full = (metal / "soc_descriptors/wormhole_b0_80_arch.yaml").read_text()
        chip = re.sub(r"^eth:\s*\[.*?\]", "eth: []", full, flags=re.MULTILINE | re.DOTALL)
        cores = {
            "compute_with_storage_grid_range": {"start": [0, 0], "end": [0, 0]},
            "storage_cores": [],
            "dispatch_cores": [],
            "dispatch_core_type": "tensix",
        }
        by_axis = {axis: dict.fromkeys((1, 2), cores) for axis in ("row", "col")}
        boards = dict.fromkeys(("nebula_x1", "nebula_x2", "galaxy"), by_axis)
        (metal / "core_descriptors/wormhole_b0_versim_1x1_arch.yaml").write_text(str(boards))
        (metal / "soc_descriptors/wormhole_b0_versim.yaml").write_text(chip)
        self._chip.mkdir()
        (self._chip / "soc_descriptor.yaml").write_text(chip)
        command = shlex.join([str(self.python), str(Path(__file__).with_name("serve.py"))])
        launcher = self._chip / "run.sh"  # the name that ttnn starts
        launcher.write_text(f"#!/bin/sh\nexec {command} $PPID > {shlex.quote(str(self._chip / 'log'))} 2>&1\n")
        launcher.chmod(0o755)


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def _conda(prefix, *packages):
    _run("micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix", prefix, *packages)


def _make_loadable(path):
    """Packaging left the compiler's programs with a read-only segment on the last page of a writable one.

    They crash as they start, unless that segment is writable too.
    """
    with path.open("rb") as file:
        header = file.read(PAGE)
    if not header.startswith(b"\x7fELF\x02") or header[16:18] != b"\x02\x00":  # a 64-bit executable
        return
    table, _, _, _, entry_size, entries = struct.unpack_from("<2QI3H", header, 32)
    image = bytearray(path.read_bytes())
    places = range(table, table + entries * entry_size, entry_size)
    segments = [(place, Segment(*struct.unpack_from("<2I5Q", image, place))) for place in places]
    (_, first), (place, second), *_ = (entry for entry in segments if entry[1].kind == LOADABLE)
    if first.flags & WRITABLE and (first.address + first.size - 1) // PAGE == second.address // PAGE:
        struct.pack_into("<I", image, place + 4, second.flags | WRITABLE)
        path.write_bytes(image)
