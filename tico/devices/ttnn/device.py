"""What the executor needs from the real ttnn or from the emulator."""

from __future__ import annotations

import inspect
import os
import re
import threading
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from tico.errors import DeviceError, TicoWarning
from tico.program.specs import Spec
from tico.program.steps import Call, Program, Weight
from tico.support.terminal import Heartbeat

if TYPE_CHECKING:
    import torch

Handle = Any
"""The device's own tensor."""

WeightUploader = Callable[[Weight, Callable[[], Any]], Handle]
"""Takes a weight and what makes its data, which it need not call."""

TESTED_TTNN = "0.81.1"
RESET_ADVICE = (
    "`tt-smi -r` resets a stuck card, but ends all work on it, and the card may be someone else's: "
    "see first who has it, with `sudo fuser -v /dev/tenstorrent/*`."
)

_GRACE_SECONDS = 1.0
_MOST_IDLE_PROGRAMS = 128


class DeviceLost(DeviceError):
    """The device has ended, and every tensor on it is gone."""


def reason_of(error: Exception) -> str:
    # ttnn's assertions read "TT_FATAL @ file: condition\ninfo:\nwhat is wrong\nbacktrace:\n...".
    text = str(error).partition("backtrace:")[0]
    return _build_failure(text) or (text.partition("\ninfo:\n")[2] or text).strip() or type(error).__name__


def _build_failure(text: str) -> str | None:
    """The compiler's first error with the line that it quotes, out of the pages that ttnn passes on."""
    kernel = re.search(r"Failed to generate binaries for (\S+)", text)
    error = re.search(r"([^/\n]*(?:error:|Error:|undefined reference|overflow).*)(?:\n +\d+ \| +(.*))?", text)
    if kernel is None or error is None:
        return None
    return f"the kernel {kernel[1]} does not build: {error[1].strip()}" + (f", at `{error[2]}`" if error[2] else "")


def warn(message: str) -> None:
    """Warn at the user's own line, so that Python's filters tell one `tico.load` from another."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("tico."), frames)
    warnings.warn(message, TicoWarning, stacklevel=len(list(ours)) + 1)


class Device(ABC):
    """One chip, which several sessions may share. Everything is done inside `claimed()`."""

    name: str
    arch: str
    gives_numbers = True
    uploads_shards = False
    """Whether an upload can stand in for a tensor whose shards ttnn picked."""
    overlaps_uploads = False
    """Whether it has a second queue, on which `write_ahead` does not wait for a running trace."""
    heartbeat: Heartbeat | None = None
    """A device that takes seconds for a call has one, on which the executor says which call it is at."""
    ttnn_version = TESTED_TTNN
    """The version that runs the calls, or that the emulator stands for."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process = os.getpid()
        self.abandoned_run: threading.Thread | None = None
        """The thread of a run that timed out."""
        self.generation = 0
        """Moves on whenever a lasting buffer may lie where an older trace writes. That trace is captured again."""
        self.live_traces = 0
        self.cache_epoch = 0
        """Moves on whenever ttnn's program cache is emptied."""
        self.idle_programs = 0
        """How many in that cache were made for Programs that have been closed."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self._lock:
            if self.is_stuck():
                advice = f" {RESET_ADVICE}" * (self.name == "ttnn")
                raise DeviceError(
                    f"The {self.name} device is still stuck in a run that timed out. End this process.{advice}"
                )
            yield

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to the process from which this one was forked."""
        return self._process != os.getpid()

    def abandon(self, run: threading.Thread) -> None:
        """Nobody waits for this thread's run any more."""
        self.abandoned_run = run

    def is_stuck(self) -> bool:
        run = self.abandoned_run
        if run is None:
            return False
        run.join(_GRACE_SECONDS)
        return run.is_alive()

    def adapted(self, program: Program) -> Program:
        """`program` with whatever this device spells differently."""
        return program

    @abstractmethod
    def bind(self, call: Call) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        """The function, args and kwargs that make `call`, with everything but its DeviceTensors resolved."""

    @abstractmethod
    def upload(self, data: torch.Tensor, spec: Spec) -> Handle:
        """`data` comes from `transfers.to_device`."""

    def weight_uploader(self) -> WeightUploader:
        """For one session."""
        return lambda weight, data: self.upload(data(), weight.tensor.spec)

    @abstractmethod
    def write(self, data: torch.Tensor, spec: Spec, target: Handle) -> None:
        """Upload into a buffer that exists."""

    def zeros(self, spec: Spec, target: Handle | None = None) -> Handle:
        """Zeros in tiles, in `target` or in a new buffer. A chip writes them by itself."""
        from tico.devices.ttnn.execution.transfers import blank

        if target is None:
            return self.upload(blank(spec), spec)
        self.write(blank(spec), spec, target)
        return target

    @abstractmethod
    def download(self, tensor: Handle) -> torch.Tensor:
        """A tensor that shares memory with nothing."""

    @abstractmethod
    def deallocate(self, tensor: Handle) -> None: ...

    def require_alive(self, tensor: Handle) -> None:  # noqa: B027
        """What is left of a download on a device that gives no numbers."""

    def sharding(self, tensor: Handle) -> str:
        """ttnn's JSON for the memory config of a sharded tensor, and otherwise nothing."""
        return ""

    def capture(self, run: Callable[[], None]) -> Any:
        """Record the calls that `run` makes as a trace, without executing them."""
        trace = self.begin_capture()
        try:
            try:
                run()
            finally:
                self.end_capture(trace)
        except BaseException:
            self.release_trace(trace)
            raise
        return trace

    @contextmanager
    def beside_traces(self) -> Iterator[None]:
        """For a block that allocates buffers which are to outlive replays."""
        if not self.live_traces:
            yield
            return
        is_fenced, in_l1 = self.fence_traces(), self.l1_in_use()
        try:
            yield
            # L1 has no room for a fence. Only the semaphores of collectives stay there.
            is_fenced = is_fenced and self.l1_in_use() <= in_l1
        except BaseException:
            is_fenced = False
            raise
        finally:
            self.generation += not is_fenced

    def fence_traces(self) -> bool:
        """Keep new buffers in DRAM from where the traces write, until the next capture. False if it cannot."""
        return False

    def l1_in_use(self) -> int:
        return 0

    def begin_capture(self) -> Any:
        raise NotImplementedError

    def end_capture(self, trace: Any) -> None:
        raise NotImplementedError

    @abstractmethod
    def replay(self, trace: Any) -> None: ...

    def write_ahead(self, data: torch.Tensor, spec: Spec, target: Handle) -> None:
        """`write`, past the work that is queued. None of that work may use `target`."""
        raise NotImplementedError

    def start_replay(self, trace: Any, results: list[Handle]) -> Any:
        """Queue a replay and the reading of its `results`, and return a ticket for `collect` without waiting."""
        raise NotImplementedError

    def collect(self, ticket: Any) -> list[torch.Tensor]:
        raise NotImplementedError

    @abstractmethod
    def release_trace(self, trace: Any) -> None: ...

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the calls made so far."""

    def launch_count(self) -> int | None:
        """ttnn's own counter of device operations, where there is one."""
        return None

    def cached_programs(self) -> int:
        """The size of ttnn's program cache, which gains an entry for each call with new shapes and never drops one."""
        return 0

    def clear_programs(self) -> None:  # noqa: B027
        """Empty that cache. Every trace is then invalid."""

    def trim_programs(self) -> None:
        """Bound the cache, between two runs.

        ttnn can only drop all programs. That waits until most are idle, so that building the others again costs no
        more than building the idle ones did.
        """
        if self.idle_programs > _MOST_IDLE_PROGRAMS and 2 * self.idle_programs > self.cached_programs():
            self.cache_epoch += 1
            self.idle_programs = 0
            self.clear_programs()

    def close(self) -> None:  # noqa: B027
        """Give up one session's share of the device."""
