"""The real ttnn as a Device: a card, a simulator or the mock. A process gets only one of the three."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

from tico.devices.ttnn.cache import disk_cache
from tico.devices.ttnn.cache.weight_cache import WeightCache
from tico.devices.ttnn.chips import ttnn_versions
from tico.devices.ttnn.chips.fence import Fence
from tico.devices.ttnn.device import Device, Handle, WeightUploader, reason_of, warn
from tico.errors import DeviceError
from tico.program.per_chip import Shards
from tico.program.sharding import memory_config_of
from tico.program.specs import DRAM, L1, Constant, DataType, Layout, Memory, Spec, TtnnObject
from tico.program.steps import Call, Program, Weight

# Convolutions and pools keep their index tables in this part of each core's L1.
L1_SMALL_BYTES = 32 << 10
TRACE_BYTES = 256 << 20
_UPLOAD_QUEUE = 1
_LARGE_BYTES = 4 << 20
_UNRELEASED = "built from source"

WITHOUT_DEBUGGING = {"TT_METAL_INSPECTOR": "0", "TT_METAL_DISABLE_XIP_DUMP": "1", "TT_METAL_DISABLE_BACKTRACE": "1"}
"""ttnn's debugging aids cost time for each kernel, error or call. The inspector also opens a port."""

_choice = threading.Lock()
_chosen: TtnnDevice | None = None


def ttnn_directory(device: str) -> Path:
    """Where ttnn is installed, found without importing it."""
    spec = importlib.util.find_spec("ttnn")
    if spec is None or spec.origin is None:
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise DeviceError(
            f'device="{device}" needs ttnn, which is not installed. In the checkout, run `pip install ".[ttnn]"` '
            f"on Linux with Python 3.10 or 3.12, for which it has wheels (this is {python}). "
            'device="emulator" and device="cpu" work without it.'
        )
    return Path(spec.origin).parent


def checked_version() -> str:
    """The version of the installed ttnn, with a warning if it is not one that we test."""
    try:
        version = importlib.metadata.version("ttnn")
    except importlib.metadata.PackageNotFoundError:
        version = _UNRELEASED
    if version not in ttnn_versions.TESTED:
        advice = f"`pip install ttnn=={ttnn_versions.CURRENT}` gives the one that is"
        warn(f"ttnn {version} is not tested with this release; {advice}.")
    return version


def require_kind(name: str) -> None:
    if _chosen is not None and _chosen.name != name:
        raise DeviceError(
            f'This process has used device="{_chosen.name}", and ttnn chooses between its mock and a chip only once. '
            f'Use device="{name}" in another process. A card serves one process at a time, and may be someone else\'s.'
        )


def shared_device(
    name: str, make: Callable[[], TtnnDevice], mesh: tuple[int, int] = (1, 1), fabric: bool = False
) -> TtnnDevice:
    """One more share of the process's device. `make` describes it if there is none, or a card's that is closed."""
    global _chosen
    if _chosen is not None and _chosen.is_inherited:
        raise DeviceError(
            'This process was forked from one that had used ttnn, whose threads it lacks. Use the "spawn" method.'
        )
    with _choice:
        require_kind(name)
        # A mock is a whole machine, which ttnn reads once. A card can be opened again in another way.
        if _chosen is None or (name != "mock" and _chosen.handle is None):
            _chosen = make()
        device = _chosen
        if device.mesh != mesh:
            cure = f"Use a mock with mesh={mesh} in another process" if name == "mock" else "Close its sessions first"
            raise DeviceError(f"This process has opened its chips as mesh={device.mesh}. {cure}.")
        device.open(fabric)
    return device


@contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """ttnn reads these once. Taking them back keeps them from the processes that the user starts."""

    def apply(values: Mapping[str, str | None]) -> None:
        for key, value in values.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value

    before = {key: os.environ.get(key) for key in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)


class TtnnDevice(Device):
    """Open for as long as a session has a share of it. `variables` hold while ttnn starts; None unsets one."""

    def __init__(
        self, name: str, variables: Mapping[str, str | None], *, can_trace: bool = False, mesh: tuple[int, int] = (1, 1)
    ) -> None:
        super().__init__()
        self.mesh = mesh
        self.name = name
        self.can_trace = can_trace
        self.overlaps_uploads = can_trace and mesh == (1, 1)
        self.has_fabric = False
        self.ttnn: Any = None
        self.handle: Any = None
        # ttnn logs to stdout, and its errors reach us as exceptions anyway.
        self._variables = {"TT_LOGGER_LEVEL": os.environ.get("TT_LOGGER_LEVEL", "off"), **variables}
        self._constants: dict[Constant, Any] = {}
        self._configs: dict[str, Any] = {}
        self._fence: Fence | None = None
        self._shares = 0
        self.ttnn_version = ""

    def open(self, fabric: bool = False) -> None:
        """`fabric` asks for the links between chips, which collectives need."""
        with self.claimed():
            if fabric and self.handle is not None and not self.has_fabric:
                raise DeviceError(
                    "The mesh is open for data parallel, without the fabric that tensor parallel needs. "
                    "Close its sessions first, or open the tensor-parallel one before them."
                )
            self._shares += 1  # first, as the collector may close a forgotten session at any point
            try:
                if self.handle is None:
                    self.has_fabric = fabric
                    with _environment(self._variables):
                        self._start()
            except Exception as error:
                raise DeviceError(f"ttnn could not open the {self.name} device: {reason_of(error)}") from error
            finally:
                self._shares -= self.handle is None

    def close(self) -> None:
        with self.claimed():
            self._shares -= 1
            if not self._shares:
                self._configs.clear()
                self._fence = None
                self._stop()

    def child_environment(self) -> dict[str, str]:
        """For a process whose ttnn is to open this device."""
        return {key: value for key, value in {**os.environ, **self._variables}.items() if value is not None}

    def _start(self) -> None:
        if self.ttnn is None:
            self.ttnn_version = checked_version()
            importlib.import_module("loguru").logger.disable("ttnn")
            self.ttnn = importlib.import_module("ttnn")
            self._constants = {name: self._named(name.value) for name in (*DataType, *Layout, DRAM, L1)}
        is_old = self.ttnn_version in ttnn_versions.OLD
        self.overlaps_uploads &= not is_old
        trace_bytes = TRACE_BYTES if self.can_trace else 0
        queues = {"num_command_queues": 2} if self.overlaps_uploads else {}
        self.handle = self._open(l1_small_size=L1_SMALL_BYTES, trace_region_size=trace_bytes, **queues)
        self._fence = None if is_old else Fence(self.ttnn, self.handle)
        self.arch = self.handle.arch().name.lower().removesuffix("_b0")

    def _open(self, **sizes: int) -> Handle:
        return self.ttnn.open_device(device_id=0, **sizes)

    def _stop(self) -> None:
        handle, self.handle = self.handle, None
        self.ttnn.close_device(handle)

    def resolve(self, argument: Any) -> Any:
        """The real object for a constant or a TtnnObject, inside lists too."""
        if isinstance(argument, (list, tuple)):
            return type(argument)(map(self.resolve, argument))
        if isinstance(argument, Constant):
            return self._named(argument.value)
        if not isinstance(argument, TtnnObject):
            return argument
        named = self._named(argument.path)
        if argument.args is None:
            return named
        # Calls share equal configs, which then stay in the processor's cache.
        if (text := repr(argument)) not in self._configs:
            options = {key: self.resolve(item) for key, item in argument.kwargs}
            self._configs[text] = named(*self.resolve(argument.args), **options)
        return self._configs[text]

    def _named(self, path: str) -> Any:
        root, *names = path.split(".")
        return reduce(getattr, names, self.handle if root == "device" else self.ttnn)

    def adapted(self, program: Program) -> Program:
        return ttnn_versions.adapted(program, self.ttnn_version)

    def bind(self, call: Call) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        kwargs = {keyword: self.resolve(item) for keyword, item in call.kwargs.items()}
        return self._named(call.function), self.resolve(list(call.args)), kwargs

    def _on_host(self, data: torch.Tensor, spec: Spec) -> Handle:
        return self.ttnn.from_torch(data, self._constants[spec.dtype], layout=self._constants[spec.layout])

    def upload(self, data: torch.Tensor, spec: Spec) -> Handle:
        return self._placed(self._on_host(data, spec), spec)

    def weight_uploader(self) -> WeightUploader:
        # The old ttnns store tensors in another way, and a build from source has no version to key them by.
        if self.ttnn_version in (*ttnn_versions.OLD, _UNRELEASED):
            return super().weight_uploader()
        disk = disk_cache.configured()
        cache = disk and WeightCache(disk, self.ttnn, (self.ttnn_version, self.name, self.arch, self.mesh))

        def upload(weight: Weight, data: Callable[[], Any]) -> Handle:
            tile = partial(self._weight_on_host, data, weight.tensor.spec)
            return self._placed(cache.tiled(weight, tile) if cache else tile(), weight.tensor.spec)

        return upload

    def _weight_on_host(self, make: Callable[[], Any], spec: Spec) -> Handle:
        data = make()
        if spec.nbytes < _LARGE_BYTES or not spec.is_padded or spec.rank < 2 or isinstance(data, Shards):
            return self._on_host(data, spec)
        # ttnn would pad it in a third copy, while the first is still held. This gives the same bytes.
        *_, height, width = spec.padded_shape
        data = torch.nn.functional.pad(data, (0, width - spec.shape[-1], 0, height - spec.shape[-2]))
        shapes = (self.ttnn.Shape(list(shape)) for shape in (spec.shape, spec.padded_shape))
        return self.ttnn.reshape(self._on_host(data, spec), *shapes)

    def _placed(self, tensor: Handle, spec: Spec) -> Handle:
        if spec.memory is Memory.HOST:
            return tensor
        return self.ttnn.to_device(tensor, self.handle, memory_config=self._memory_of(spec))

    def _memory_of(self, spec: Spec) -> Any:
        return self._constants.get(spec.memory) or self.resolve(memory_config_of(spec))

    def write(self, data: torch.Tensor, spec: Spec, target: Handle) -> None:
        self.ttnn.copy_host_to_device_tensor(self._on_host(data, spec), target)

    def allocate(self, spec: Spec) -> Handle:
        dtype, layout, memory = self._constants[spec.dtype], self._constants[spec.layout], self._memory_of(spec)
        return self.ttnn.allocate_tensor_on_device(
            self.ttnn.Shape(list(spec.shape)), dtype, layout, self.handle, memory
        )

    def zeros(self, spec: Spec, target: Handle | None = None) -> Handle:
        if self.ttnn_version in ttnn_versions.OLD or not spec.dtype.is_float:
            return super().zeros(spec, target)
        target = self.allocate(spec) if target is None else target
        self.ttnn.fill(target, 0.0, output_tensor=target)
        return target

    def download(self, tensor: Handle) -> torch.Tensor:
        return self.ttnn.to_torch(tensor)

    def deallocate(self, tensor: Handle) -> None:
        tensor.deallocate(True)  # ttnn.deallocate, without a wrapper that costs as much again

    def sharding(self, tensor: Handle) -> str:
        config = tensor.memory_config()
        return config.to_json() if config.is_sharded() else ""

    def begin_capture(self) -> Any:
        trace = self.ttnn.begin_trace_capture(self.handle, cq_id=0)
        if self._fence:
            self._fence.begin_capture()
        return trace

    def end_capture(self, trace: Any) -> None:
        if self._fence:
            self._fence.end_capture(trace)
        self.ttnn.end_trace_capture(self.handle, trace, cq_id=0)

    def fence_traces(self) -> bool:
        return self._fence is not None and self._fence.put_up()

    def l1_in_use(self) -> int:
        return self.ttnn.get_memory_view(self.handle, self.ttnn.BufferType.L1).total_bytes_allocated_per_bank

    def replay(self, trace: Any) -> None:
        self.ttnn.execute_trace(self.handle, trace, cq_id=0, blocking=True)

    def write_ahead(self, data: torch.Tensor, spec: Spec, target: Handle) -> None:
        on_host = self._on_host(data, spec)
        self.ttnn.copy_host_to_device_tensor(on_host, target, cq_id=_UPLOAD_QUEUE)
        self.ttnn.event_synchronize(self.ttnn.record_event(self.handle, _UPLOAD_QUEUE))

    def start_replay(self, trace: Any, results: list[Handle]) -> Any:
        self.ttnn.execute_trace(self.handle, trace, cq_id=0, blocking=False)
        arriving = [self.ttnn.from_device(tensor, blocking=False) for tensor in results]
        return arriving, self.ttnn.record_event(self.handle, 0)

    def collect(self, ticket: Any) -> list[torch.Tensor]:
        arriving, event = ticket
        self.ttnn.event_synchronize(event)
        return list(map(self.download, arriving))

    def release_trace(self, trace: Any) -> None:
        if self._fence:
            self._fence.release(trace)
        self.ttnn.release_trace(self.handle, trace)

    def synchronize(self) -> None:
        self.ttnn.synchronize_device(self.handle)

    def cached_programs(self) -> int:
        return self.handle.num_program_cache_entries()

    def clear_programs(self) -> None:
        self.synchronize()
        self.handle.clear_program_cache()

    def launch_count(self) -> int | None:
        return self.ttnn._ttnn.get_device_operation_id()
