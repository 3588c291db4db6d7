"""`device="mock"`: the real ttnn on a chip that does not exist.

ttnn checks arguments, builds programs and allocates memory, but runs no kernel. It still compiles each one, with a
compiler that its wheel lacks, so a placeholder stands in. A real device must never see that placeholder or its empty
kernels: both lie in a temporary directory, which ttnn hears of only together with the mock's cluster. A mock that
`compiles` has the real compiler instead, and keeps its kernels.
"""

from __future__ import annotations

import atexit
import os
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tico.devices.ttnn.chips.boards import BOARDS, Board
from tico.devices.ttnn.chips.chip import WITHOUT_DEBUGGING, TtnnDevice, shared_device, ttnn_directory
from tico.devices.ttnn.chips.mesh import TtnnMesh
from tico.devices.ttnn.chips.sfpi import COMPILER, compiling_variables, link_runtime_files
from tico.devices.ttnn.device import Handle, WeightUploader
from tico.errors import DeviceError, InputError
from tico.program.specs import Memory
from tico.program.steps import Weight
from tico.program.target import target_of
from tico.support.terminal import Heartbeat


class Mock(TtnnDevice):
    gives_numbers = False
    reads_weights = True
    """If not, a weight only gets its memory, which is all that a model without weights needs."""

    def __init__(self, board: Board, compiles: bool = False, mesh: tuple[int, int] = (1, 1)) -> None:
        package = ttnn_directory("mock")
        home = Path(tempfile.mkdtemp(prefix="tico-mock-"))
        atexit.register(_remove, home, os.getpid())
        (home / "cluster.yaml").write_text(board.cluster_description())
        variables = {
            "TT_METAL_MOCK_CLUSTER_DESC_PATH": str(home / "cluster.yaml"),
            **(compiling_variables(package, home, "mock") if compiles else _placeholder_variables(package, home)),
            "TT_METAL_LOGS_PATH": str(home / "logs"),
            "TT_METAL_SIMULATOR": None,
            "TT_METAL_SLOW_DISPATCH_MODE": None,
            **WITHOUT_DEBUGGING,
        }
        super().__init__("mock", variables, mesh=mesh)
        self.compiles = compiles
        self.heartbeat = Heartbeat("Compiling") if compiles else None

    def weight_uploader(self) -> WeightUploader:
        upload = super().weight_uploader()

        def upload_or_allocate(weight: Weight, data: Callable[[], Any]) -> Handle:
            spec = weight.tensor.spec
            return upload(weight, data) if self.reads_weights or spec.memory is Memory.HOST else self.allocate(spec)

        return upload_or_allocate

    # Nothing answers a read on the mock: each stays in a queue with its buffer, and ttnn hangs once that is full.

    def require_alive(self, tensor: Handle) -> None:
        if not tensor.is_allocated():
            raise RuntimeError("the tensor was released")

    def download(self, tensor: Handle) -> torch.Tensor:
        self.require_alive(tensor)
        return torch.zeros((), device="cpu").expand(tuple(tensor.shape))

    def synchronize(self) -> None:
        pass


class MockMesh(Mock, TtnnMesh):
    pass


def open_mock(
    arch: str | None = None, mesh: tuple[int, int] = (1, 1), fabric: bool = False, compiles: bool = False
) -> TtnnDevice:
    """Without `arch`: the mock that this process already has, or else a Wormhole."""
    target = target_of(arch, mesh)
    boards = [board for (chip, _), board in BOARDS.items() if chip == target.arch]
    board = next((board for board in boards if board.chips >= target.chips), None)
    if board is None:
        raise InputError(
            f"The mock has {boards[-1].chips} {target.arch} chips at most, and mesh={mesh} needs {target.chips}. "
            'Use a smaller mesh, or device="emulator".'
        )
    kind = Mock if board.chips == 1 else MockMesh
    device = shared_device("mock", lambda: kind(board, compiles, mesh), mesh, fabric)
    if compiles and not (isinstance(device, Mock) and device.compiles):
        device.close()
        raise DeviceError(
            "This process has a mock with a placeholder for the compiler, and ttnn chooses its compiler only once. "
            "Compile on a mock in another process."
        )
    if arch not in (None, device.arch):
        device.close()
        raise DeviceError(
            f"This process has a {device.arch} mock, and ttnn chooses its chip only once. "
            f"Use a {arch} mock in another process."
        )
    return device


def mock_environment(arch: str | None = None) -> dict[str, str]:
    """For a child process that opens ttnn by itself. It holds for as long as this process lives."""
    return {"LOGURU_LEVEL": "WARNING", **Mock(BOARDS[target_of(arch).arch, 1]).child_environment()}


def run_on_mock(command: Sequence[str], arch: str | None = None) -> int:
    """The exit status, as a shell would give it."""
    environment = mock_environment(arch)
    try:
        status = subprocess.run(command, env=environment).returncode
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}. For a script, put `python` before it.") from error
    return status if status >= 0 else 128 - status


def _remove(home: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(home, ignore_errors=True)


def _placeholder_variables(package: Path, home: Path) -> dict[str, str]:
    """Lay out ttnn's own runtime files, with the placeholder where ttnn looks for its compiler."""
    root = home / "root"
    link_runtime_files(root, package)
    compiler = root / "runtime/sfpi" / COMPILER
    compiler.parent.mkdir(parents=True)
    compiler.write_text(_placeholder(f"{compiler.name} {_firmware_compiler(package)}"))
    compiler.chmod(0o700)
    return {"TT_METAL_RUNTIME_ROOT": str(root), "TT_METAL_CACHE": str(home / "cache")}


def _firmware_compiler(package: Path) -> str:
    """Which compiler built the wheel's firmware. ttnn uses that firmware only if ours claims to be the same."""
    for firmware in package.glob("tt_metal/pre-compiled/*/brisc/brisc.elf"):
        if found := re.search(rb"GCC: (\(tenstorrent/sfpi[^\0]*)", firmware.read_bytes()):
            return found[1].decode()
    raise DeviceError('This ttnn has no prebuilt firmware, which the mock needs. Run `pip install ".[ttnn]"`.')


def _placeholder(version: str) -> str:
    """A shell script that uses only builtins, since it runs ten times for each new kernel."""
    kernel = "".join(f"\\{byte:03o}" for byte in _empty_kernel())
    return f"""#!/bin/sh
for word; do
    case $previous in -o) output=$word ;; -MF) depends=$word ;; esac
    previous=$word
done
case $1,$output in
    --version,*) echo {shlex.quote(version)} ;;
    *.elf) printf '{kernel}' > "$output" ;;
    *) : > "$output" ;;
esac
if [ -n "$depends" ]; then echo "$output:" > "$depends"; fi
"""


def _empty_kernel() -> bytes:
    """The least that ttnn's loader takes: a 32-bit RISC-V executable that returns, with one idle relocation."""
    address, header_size, segment_size, section_size = 0x1000, 52, 32, 40
    names = b"\0.text\0.rela.text\0.symtab\0.strtab\0\0\0"
    # name: (content, type, flags, address, link, info, alignment, entry size)
    sections = {
        b".text": (struct.pack("<I", 0x8067), 1, 6, address, 0, 0, 4, 0),
        b".rela.text": (struct.pack("<3I", address, 0, 0), 4, 0x40, 0, 3, 1, 4, 12),
        b".symtab": (bytes(16), 2, 0, 0, 4, 1, 4, 16),
        b".strtab": (names, 3, 0, 0, 0, 0, 1, 0),
    }
    start = header_size + segment_size
    body, table = b"", bytes(section_size)
    for name, (content, kind, flags, at, *rest) in sections.items():
        table += struct.pack("<10I", names.index(name), kind, flags, at, start + len(body), len(content), *rest)
        body += content
    identity = struct.pack("<4s3B9x2HI", b"\x7fELF", 1, 1, 1, 2, 243, 1)
    places = struct.pack("<4I", address, header_size, start + len(body), 0)
    sizes = struct.pack("<6H", header_size, segment_size, 1, section_size, len(sections) + 1, len(sections))
    segment = struct.pack("<8I", 1, start, address, address, 4, 4, 5, 4)
    return identity + places + sizes + segment + body + table
