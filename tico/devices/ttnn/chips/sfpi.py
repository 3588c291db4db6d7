"""Tenstorrent's kernel compiler, SFPI, and the folders in which ttnn finds it and keeps what it has compiled."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tico.devices.ttnn.cache.disk_cache import FOLDER_VARIABLE, cache_folder
from tico.errors import DeviceError

VARIABLE = "TT_EXPORT_SFPI"
RELEASES = "https://github.com/tenstorrent/sfpi/releases"
COMPILER = "compiler/bin/riscv-tt-elf-g++"

_DEFAULT = "/opt/tenstorrent/sfpi"


@dataclass(frozen=True)
class Sfpi:
    folder: Path
    version: str


def wanted_version(package: Path) -> str:
    """The version that the ttnn in `package` was released with."""
    with suppress(OSError):
        if found := re.search(r"sfpi_version='(.+)'", (package / "tt_metal/sfpi-version").read_text()):
            return found[1]
    return "unknown"


def find_sfpi(package: Path) -> Sfpi:
    """The compiler that the environment names. The error says how to get the one for the ttnn in `package`."""
    folder = Path(os.environ.get(VARIABLE) or _DEFAULT).expanduser().resolve()
    try:
        banner = subprocess.run([folder / COMPILER, "--version"], capture_output=True, check=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise DeviceError(
            f"Real kernels need Tenstorrent's compiler, SFPI, and {folder / COMPILER} cannot be run: "
            f"{getattr(error, 'strerror', None) or error}. Get SFPI {wanted_version(package)} from {RELEASES}, "
            f"and set {VARIABLE} to the folder that holds `compiler` and `include`."
        ) from error
    found = re.search(r"sfpi:([\w.-]+)", banner)
    return Sfpi(folder, found[1] if found else "unknown")


def link_runtime_files(root: Path, package: Path) -> None:
    """Make `root` a runtime root of ttnn, complete but for the compiler at `runtime/sfpi`."""
    (root / "runtime").mkdir(parents=True, exist_ok=True)
    for shared in ("runtime/hw", "tt_metal", "ttnn"):
        _link(root / shared, package / shared)


def kernels_folder() -> Path | None:
    cache = cache_folder()
    return None if cache is None else cache / "kernels"


def compiling_variables(package: Path, scratch: Path, kept_in: str = "compiled") -> dict[str, str]:
    """What makes ttnn compile with SFPI. Kernels are kept in the cache folder, or without one in `scratch`."""
    sfpi = find_sfpi(package)
    # ttnn does not notice that its compiler or its kernels' sources were replaced, so each pair has its own folder.
    installed = (package / "__init__.py").stat().st_mtime_ns
    key = hashlib.sha256(repr((package, installed, sfpi)).encode()).hexdigest()[:16]
    kernels = kernels_folder()
    home = scratch if kernels is None else kernels / key
    try:
        link_runtime_files(home / "root", package)
        _link(home / "root/runtime/sfpi", sfpi.folder)
    except OSError as error:
        raise DeviceError(
            f"Compiled kernels cannot be kept in {home}: {error.strerror}. "
            f"Set {FOLDER_VARIABLE} to another folder, or to off."
        ) from error
    # ttnn puts these paths into shell commands without quoting them.
    if not re.fullmatch(r"[\w/.+@=,:-]+", str(home)):
        raise DeviceError(
            f"ttnn cannot compile kernels in {home}, whose path has a space or a character that a shell reads. "
            f"Set {FOLDER_VARIABLE} to a folder with a plain path."
        )
    return {"TT_METAL_RUNTIME_ROOT": str(home / "root"), "TT_METAL_CACHE": str(home / kept_in)}


def _link(path: Path, target: Path) -> None:
    with suppress(FileExistsError):  # from an earlier run, or from a process beside this one
        path.symlink_to(target)
