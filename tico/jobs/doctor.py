"""`tt-export doctor`. Devices are tried in child processes, so that a crash or a hang is a finding."""

import json
import os
import platform
import subprocess
import sys
from contextlib import closing, suppress
from importlib import metadata
from typing import Any

import torch

from tico import __version__
from tico.devices.backend import Options
from tico.devices.registry import DEVICES
from tico.devices.ttnn.cache import disk_cache
from tico.devices.ttnn.chips import driver, sfpi
from tico.devices.ttnn.chips.card import card_present, is_simulated, open_card
from tico.devices.ttnn.chips.chip import ttnn_directory
from tico.devices.ttnn.chips.simulator import installation
from tico.devices.ttnn.device import RESET_ADVICE
from tico.errors import TicoError
from tico.ir import Builder, DType, Entry, Graph, Model, Parameter, Tree, Value
from tico.jobs.describe import size_text
from tico.runtime.circle_model import CircleModel
from tico.runtime.load import load
from tico.support.terminal import doing, table

_PACKAGES = {
    "torch": ("everything", "pip install torch"),
    "numpy": ("everything", "pip install numpy"),
    "ttnn": ("the mock, the simulator and a card", 'pip install ".[ttnn]", on x86-64 Linux with Python 3.10 or 3.12'),
    "transformers": ("hf: models", 'pip install ".[hf]"'),
    "ai-edge-litert": ("running .tflite files on LiteRT", 'pip install ".[litert]"'),
}
_SECONDS = 300
_OPENING_SECONDS = 30
_MARK = "tico-doctor"


def _package_row(name: str) -> list[str]:
    purpose, how = _PACKAGES[name]
    try:
        return [name, metadata.version(name), purpose]
    except metadata.PackageNotFoundError:
        return [name, "missing", f"{purpose}: {how}"]


def _addition(device: str, **options: Any) -> tuple[str, str]:
    """Whether one small addition works, and how it went."""
    g, x, tree = Builder(), Value((32, 32), DType.FLOAT32, name="x"), Tree("tensor", 0)
    doubled = g.add(x, x)
    entry = Entry(Graph([x], g.nodes, [doubled]), [Parameter("x", tree)], tree, ["output"])
    numbers = (torch.arange(1024.0) % 100).view(32, 32)
    with load(CircleModel(Model({"forward": entry})), device, **options) as session:
        result, arch = session(numbers), session.report().get("arch")
    if result.is_meta:
        return "yes", f"the real ttnn accepts calls for a {arch}; it gives no numbers"
    if not torch.equal(result, numbers + numbers):
        return "no", "it runs, but an addition comes out wrong"
    chip = "simulated " * (not DEVICES[device].is_card or is_simulated())
    return "yes", "an addition comes out right" + f", on a {chip}{arch}" * DEVICES[device].runs_kernels


def _try_card(device: str, device_id: int | None) -> tuple[str, str]:
    """A card that another process holds is left alone."""
    if card_present() and not is_simulated() and (busy := driver.busy_text(driver.chosen_cards(device_id))):
        if device_id is not None or (free := driver.free_card()) is None:
            return "busy", f"{busy}. That may be someone else's work, so the card was not tried."
        device_id = free.device_id
    with closing(open_card(Options(timeout=_OPENING_SECONDS, device_id=device_id))):
        works, how = _addition(device)
    return works, how if device_id is None else f"{how} (card {device_id})"


def _try(device: str, device_id: int | None) -> tuple[str, str]:
    try:
        if DEVICES[device].is_card:
            return _try_card(device, device_id)
        if DEVICES[device].runs_kernels and (boards := _simulated_boards()):
            return _addition(device, arch=boards[0][0], mesh=(1, boards[0][1]))
        return _addition(device)
    except TicoError as error:
        return "no", " ".join(str(error).split())


def _device_rows(devices: list[str], device_id: int | None) -> list[list[str]]:
    doing(f"Trying {', '.join(devices)}")
    command = [sys.executable, "-m", __name__, json.dumps(device_id), *devices]
    try:
        child = subprocess.run(command, capture_output=True, timeout=_SECONDS, stdin=subprocess.DEVNULL)
        last = "".join(child.stderr.decode(errors="replace").strip().splitlines()[-1:])
        output, failure = child.stdout, f"the attempt ended with status {child.returncode}: {last}"
    except subprocess.TimeoutExpired as expired:
        advice = f" {RESET_ADVICE}" * (any(DEVICES[name].is_card for name in devices) and not is_simulated())
        output, failure = expired.stdout or b"", f"no answer in {_SECONDS} s.{advice}"
    lines = (line.split("\t") for line in output.decode(errors="replace").splitlines())
    found = {fields[1]: fields[1:] for fields in lines if fields[0] == _MARK}
    return [found.get(device, [device, "no", failure]) for device in devices]


def _cards_line() -> str:
    states = (driver.busy_text([card]) or f"card {card.device_id} is free" for card in driver.visible_cards())
    return f"Cards: {'; '.join(states) or 'none'}."


def _simulated_boards() -> list[tuple[str, int]]:
    found = []
    for board, build in installation.BUILDS.items():
        with suppress(TicoError):
            installation.find_library(build)
            found.append(board)
    return found


def _simulator_line() -> str:
    boards, variable = _simulated_boards(), installation.VARIABLE
    present = [build.library for board, build in installation.BUILDS.items() if board in boards]
    absent = [build.library for board, build in installation.BUILDS.items() if board not in boards]
    folder = os.environ.get(variable)
    line = f"{folder} has {', '.join(present) or 'no library'}." if folder else f"{variable} is not set."
    advice = f"\n  Download {', '.join(absent)} from {installation.RELEASES}, into the folder that {variable} names."
    return f"Simulator: {line}{advice * bool(absent)}"


def _sfpi_line() -> str:
    try:
        package = ttnn_directory("simulator")
    except TicoError:
        return f"SFPI: ttnn names the version that it needs, so install ttnn first. It is at {sfpi.RELEASES}."
    try:
        found, wanted = sfpi.find_sfpi(package), sfpi.wanted_version(package)
    except TicoError as error:
        return f"SFPI: missing. {error}"
    if found.version == wanted:
        return f"SFPI: {found.version} in {found.folder}, which is the one that ttnn asks for."
    return (
        f"SFPI: {found.version} in {found.folder}, but ttnn asks for {wanted}.\n"
        f"  Kernels may build otherwise with it, or not at all. Get {wanted} from {sfpi.RELEASES}."
    )


def _kernels_line() -> str:
    folder = sfpi.kernels_folder()
    if folder is None:
        return f"Compiled kernels: not kept. {disk_cache.FOLDER_VARIABLE} names a folder for them."
    size = 0
    for parent, _, names in os.walk(folder):  # which does not follow the links to ttnn and SFPI
        for name in names:
            with suppress(OSError):  # a compiler's temporary file
                size += os.lstat(os.path.join(parent, name)).st_size
    return f"Compiled kernels: {folder}\n  {size_text(size)}. It is safe to delete while nothing runs."


def _cache_line() -> str:
    try:
        cache = disk_cache.configured()
    except TicoError as error:
        return f"Weight cache: {error}"
    if cache is None:
        return f"Weight cache: off. {disk_cache.FOLDER_VARIABLE} names a folder for it."
    sizes = cache.entries().values()
    nearest = next(folder for folder in (cache.folder, *cache.folder.parents) if os.path.exists(folder))
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return (
        f"Weight cache: {cache.folder}{'' if is_writable else ', which cannot be written'}\n"
        f"  {len(sizes)} tiled weights, {size_text(sum(sizes))} of at most {size_text(cache.limit)}. "
        f"It is safe to delete; {disk_cache.FOLDER_VARIABLE} moves it, or switches it off."
    )


def diagnosis(device_id: int | None = None) -> str:
    # A card gets a process to itself, since ttnn chooses between its mock and a chip only once.
    groups = ([name for name in DEVICES if DEVICES[name].is_card is is_card] for is_card in (False, True))
    devices = [row for group in groups for row in _device_rows(group, device_id)]
    parts = [
        f"tt-export {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        table(["package", "version", "needed for"], map(_package_row, _PACKAGES)),
        table(["device", "works", ""], ([name, works, why if works == "yes" else ""] for name, works, why in devices)),
        "\n".join([_cards_line(), _simulator_line(), _sfpi_line(), _kernels_line(), _cache_line()]),
        *(f"{name}: {why}" for name, works, why in devices if works != "yes"),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(f"\n{_MARK}", name, *_try(name, json.loads(sys.argv[1])), sep="\t", flush=True)
