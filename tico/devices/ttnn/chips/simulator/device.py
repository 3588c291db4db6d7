"""The simulator as a Device. Each has a process of its own, so any number of them may be open, beside any other."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tico.devices.backend import Options
from tico.devices.ttnn.chips.chip import checked_version
from tico.devices.ttnn.chips.simulator.channel import Channel
from tico.devices.ttnn.chips.simulator.installation import simulator_environment
from tico.devices.ttnn.device import Device, DeviceLost, Handle
from tico.errors import DeviceError
from tico.program.specs import Spec
from tico.program.steps import Call
from tico.support.terminal import Heartbeat


class Simulator(Device):
    name = "simulator"
    heartbeat: Heartbeat

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.arch = options.target.arch
        self.overlaps_uploads = options.trace
        self.heartbeat = Heartbeat("Simulating", "the chip's start")
        # A TemporaryDirectory would also be removed when a forked child exits.
        self._scratch = Path(tempfile.mkdtemp(prefix="tico-simulator-"))
        try:
            environment = simulator_environment(options, self._scratch)
            self.ttnn_version = checked_version()
            self._channel = Channel(environment, self._scratch, self.heartbeat.beat)
        except BaseException:
            shutil.rmtree(self._scratch, ignore_errors=True)
            raise
        try:
            mesh = options.mesh or (1, 1)
            self._channel.request("start", mesh, options.trace, options.needs_fabric, timeout=options.timeout)
        except BaseException as error:
            self.close()
            if isinstance(error, DeviceLost):
                raise DeviceError(f"ttnn could not open the simulator. {error}") from error
            raise

    @property
    def is_lost(self) -> bool:
        return bool(self._channel.ending)

    def bind(self, call: Call) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        return partial(self._call, call.function), list(call.args), dict(call.kwargs)

    def _call(self, function: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._channel.request("call", function, args, kwargs)

    def upload(self, data: torch.Tensor, spec: Spec) -> Handle:
        self.heartbeat.beat("an upload")
        return self._channel.request("upload", data, spec)

    def write(self, data: torch.Tensor, spec: Spec, target: Handle) -> None:
        self._channel.request("write", data, spec, target)

    def zeros(self, spec: Spec, target: Handle | None = None) -> Handle:
        self.heartbeat.beat("a blank state")
        return self._channel.request("zeros", spec, target)

    def download(self, tensor: Handle) -> torch.Tensor:
        return self._channel.request("download", tensor)

    def deallocate(self, tensor: Handle) -> None:
        self._channel.request("deallocate", tensor)

    def sharding(self, tensor: Handle) -> str:
        return self._channel.request("sharding", tensor)

    def begin_capture(self) -> Any:
        return self._channel.request("begin_capture")

    def end_capture(self, trace: Any) -> None:
        if not self.is_lost:
            self._channel.request("end_capture", trace)

    def replay(self, trace: Any) -> None:
        self.heartbeat.beat("the trace")
        self._channel.request("replay", trace)

    def fence_traces(self) -> bool:
        return self._channel.request("fence_traces")

    def l1_in_use(self) -> int:
        return self._channel.request("l1_in_use")

    def write_ahead(self, data: torch.Tensor, spec: Spec, target: Handle) -> None:
        self._channel.request("write_ahead", data, spec, target)

    def start_replay(self, trace: Any, results: list[Handle]) -> Any:
        return self._channel.request("start_replay", trace, results)

    def collect(self, ticket: Any) -> list[torch.Tensor]:
        self.heartbeat.beat("the trace")
        return self._channel.request("collect", ticket)

    def release_trace(self, trace: Any) -> None:
        if not self.is_lost:
            self._channel.request("release_trace", trace)

    def launch_count(self) -> int | None:
        return self._channel.request("launch_count")

    def cached_programs(self) -> int:
        return 0 if self.is_lost else self._channel.request("cached_programs")

    def clear_programs(self) -> None:
        if not self.is_lost:
            self._channel.request("clear_programs")

    def abandon(self, run: threading.Thread) -> None:
        super().abandon(run)
        self.end("A run on the simulator was given up, and the simulator has been ended.")

    def end(self, why: str) -> None:
        """Stop it in whatever it is doing, from any thread."""
        self._channel.end(why)

    def close(self) -> None:
        self._channel.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def open_simulator(options: Options) -> Simulator:
    return Simulator(options)
