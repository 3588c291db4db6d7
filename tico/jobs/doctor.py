"""`tt-export doctor`. Devices are tried in child processes, so that a crash or a hang is a finding."""

import os
import platform
import subprocess
import sys
from importlib import metadata

from tico import __version__
from tico.errors import TicoError
from tico.jobs.describe import size_text
from tico.runtime import disk_cache
from tico.support.terminal import doing, table

_PACKAGES = {
    "torch": ("everything", "pip install torch"),
    "numpy": ("everything", "pip install numpy"),
    "ttnn": ("the mock and a card", 'pip install ".[ttnn]", on x86-64 Linux with Python 3.10 or 3.12'),
    "transformers": ("hf: models", 'pip install ".[hf]"'),
    "ai-edge-litert": ("running .tflite files on LiteRT", 'pip install ".[litert]"'),
}
_PROCESSES = (("cpu", "emulator", "ttnn"), ("mock",))
"""ttnn chooses between its mock and a chip once in a process."""
_SECONDS = 180
_MARK = "tico-doctor"


def _package_row(name: str) -> list[str]:
    purpose, how = _PACKAGES[name]
    try:
        return [name, metadata.version(name), purpose]
    except metadata.PackageNotFoundError:
        return [name, "missing", f"{purpose}: {how}"]


def _try(device: str) -> str:
    """Run one small addition, and say how it went."""
    import torch

    from tico.circle_model import CircleModel
    from tico.ir import Builder, DType, Entry, Graph, Model, Parameter, Tree, Value
    from tico.runtime.session import load

    g, x, tree = Builder(), Value((32, 32), DType.FLOAT32, name="x"), Tree("tensor", 0)
    doubled = g.add(x, x)
    entry = Entry(Graph([x], g.nodes, [doubled]), [Parameter("x", tree)], tree, ["output"])
    numbers = (torch.arange(1024.0) % 100).view(32, 32)
    try:
        with load(CircleModel(Model({"forward": entry})), device) as session:
            result, arch = session(numbers), session.report().get("arch")
    except TicoError as error:
        return f"no\t{' '.join(str(error).split())}"
    if result.is_meta:
        return f"yes\tthe real ttnn accepts calls for a {arch}; it gives no numbers"
    if not torch.equal(result, numbers + numbers):
        return "no\tit runs, but an addition comes out wrong"
    chip = "simulated " * bool(device == "ttnn" and os.environ.get("TT_METAL_SIMULATOR"))
    return "yes\tan addition comes out right" + (f", on a {chip}{arch}" if device == "ttnn" else "")


def _device_rows(devices: tuple[str, ...]) -> list[list[str]]:
    doing(f"Trying {', '.join(devices)}")
    command = [sys.executable, "-m", __name__, *devices]
    try:
        child = subprocess.run(command, capture_output=True, timeout=_SECONDS, stdin=subprocess.DEVNULL)
        last = "".join(child.stderr.decode(errors="replace").strip().splitlines()[-1:])
        output, failure = child.stdout, f"the attempt ended with status {child.returncode}: {last}"
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"no answer in {_SECONDS} s. `tt-smi -r` resets a stuck card"
    lines = (line.split("\t") for line in output.decode(errors="replace").splitlines())
    found = {fields[1]: fields[1:] for fields in lines if fields[0] == _MARK}
    return [found.get(device, [device, "no", failure]) for device in devices]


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


def diagnosis() -> str:
    devices = [row for group in _PROCESSES for row in _device_rows(group)]
    parts = [
        f"tt-export {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        table(["package", "version", "needed for"], map(_package_row, _PACKAGES)),
        table(["device", "works", ""], ([name, works, why if works == "yes" else ""] for name, works, why in devices)),
        _cache_line(),
        *(f"{name}: {why}" for name, works, why in devices if works != "yes"),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f"\n{_MARK}\t{name}\t{_try(name)}", flush=True)
