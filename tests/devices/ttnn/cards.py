"""A machine with cards, made of files: the driver's nodes, real robust mutexes, and a stand-in for ttnn."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tico.devices.ttnn.chips import card, chip, driver

TTNN = """
import ctypes, os, types
from unittest.mock import MagicMock

opened = []
_rest = MagicMock()


def open_device(device_id, **sizes):
    if os.environ.get("OPENING_SECONDS"):  # as ttnn does, it keeps Python's lock
        ctypes.PyDLL(None).sleep(int(os.environ["OPENING_SECONDS"]))
    opened.append((os.environ.get("TT_VISIBLE_DEVICES"), device_id))
    arch = types.SimpleNamespace(name="BLACKHOLE")
    return types.SimpleNamespace(arch=lambda: arch, num_program_cache_entries=lambda: 0)


def __getattr__(name):
    return getattr(_rest, name)
"""
HOLDER = """
import ctypes, mmap, os, struct, sys
libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(8)
with open(sys.argv[1], "w+b") as file:
    file.truncate(56)
    memory = mmap.mmap(file.fileno(), 56)
mutex = (ctypes.c_char * 40).from_buffer(memory)
libc.pthread_mutexattr_init(attributes)
libc.pthread_mutexattr_setpshared(attributes, 1)
libc.pthread_mutexattr_setrobust(attributes, 1)
libc.pthread_mutex_init(mutex, attributes)
libc.pthread_mutex_lock(mutex)
struct.pack_into("2i", memory, 48, os.getpid(), os.getpid())
print(flush=True)
sys.stdin.read()
"""
ADDRESSES = {0: "0000:c1:00.0", 1: "0000:01:00.0", 2: "0000:41:00.0"}
"""By node. ttnn counts in the order of the addresses, so its card 0 is node 1."""


def lay_out(folder, monkeypatch):
    for name in ("nodes", "locks", "python/ttnn"):
        (folder / name).mkdir(parents=True)
    for node, address in ADDRESSES.items():
        (folder / f"nodes/{node}").touch()
        (folder / f"class/tenstorrent!{node}").mkdir(parents=True)
        (folder / f"class/tenstorrent!{node}/device").symlink_to(folder / address)
    (folder / "python/ttnn/__init__.py").write_text(TTNN)
    (folder / "python/loguru.py").write_text("from unittest.mock import MagicMock\nlogger = MagicMock()")
    for name, place in {"NODES": "nodes", "_LOCKS": "locks", "_CLASS": "class"}.items():
        monkeypatch.setattr(driver, name, folder / place)
    monkeypatch.syspath_prepend(folder / "python")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    for module in ("ttnn", "loguru"):
        monkeypatch.setitem(sys.modules, module, None)  # so that the real one, or its absence, comes back
        del sys.modules[module]
    for variable in ("TT_VISIBLE_DEVICES", "TT_METAL_SIMULATOR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(chip, "checked_version", lambda: "0.81.1")
    monkeypatch.setattr(chip, "_chosen", None)
    monkeypatch.setattr(card, "_taken", None)


def lock_of(node):
    return Path(driver._LOCKS, f"TT_UMD_LOCK.CHIP_IN_USE_{node}_PCIe")


@contextmanager
def held(node):
    """A process that has the card, and is killed at the end."""
    command = [sys.executable, "-S", "-c", HOLDER, lock_of(node)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            yield holder
        finally:
            holder.kill()
