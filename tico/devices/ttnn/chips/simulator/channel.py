"""The child process in which the simulator runs, and the requests that cross to it.

Messages are pickles. ttnn's own objects stay in the child, and a number stands for each.
"""

from __future__ import annotations

import io
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tico.devices.ttnn.device import DeviceLost
from tico.errors import DeviceError

_WORKER = "tico.devices.ttnn.chips.simulator.worker"
_POLL_SECONDS = 0.5


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def encode(message: Any, number_of: Callable[[Any], int | None]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return number_of(item)

        def reducer_override(self, item: Any) -> Any:
            # torch's own pickle fails for uint32, and holds all that a view is a view of.
            if not isinstance(item, torch.Tensor):
                return NotImplemented
            elements = item.clone(memory_format=torch.contiguous_format).view(-1)
            return _tensor, (elements.view(torch.uint8).numpy(), item.dtype, tuple(item.shape))

    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    return file.getvalue()


def decode(data: bytes, object_of: Callable[[int], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return object_of(number)

    return Unpickler(io.BytesIO(data)).load()


def abort_in(output: str) -> str:
    """The error with which ttsim ended a process that printed `output`, if it did."""
    found = re.search(r"^\[\d+\] ERROR: (.*)", output, re.MULTILINE)
    return found[1].strip() if found else ""


class Remote:
    """An object in the child, which lives for as long as this does."""

    def __init__(self, number: int, dropped: deque[int]) -> None:
        self.number, self._dropped = number, dropped

    def __del__(self) -> None:
        self._dropped.append(self.number)


class Channel:
    """`waiting` is called twice a second while a request has no answer."""

    def __init__(self, environment: Mapping[str, str], folder: Path, waiting: Callable[[], None]) -> None:
        self.ending = ""
        """Why the child is gone. It is empty while the child lives."""
        self._log, self._waiting = folder / "log", waiting
        self._dropped: deque[int] = deque()
        self._connection, theirs = Pipe()
        watched, self._lifeline = Pipe(duplex=False)
        descriptors = theirs.fileno(), watched.fileno()
        with theirs, watched, open(self._log, "wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", _WORKER, *map(str, descriptors)],
                env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                start_new_session=True,  # its compilers end with it, and Ctrl-C reaches only us
            )

    def request(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        """What that method of the Worker returns."""
        if self.ending:
            raise DeviceLost(f"{self.ending}\nThe simulator's memory went with it. Open the model again.")
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        message = encode((dropped, method, args), lambda item: item.number if isinstance(item, Remote) else None)
        try:
            self._connection.send_bytes(message)
            self._wait(timeout)
            answer = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            self.ending = self.ending or self._last_words()
            raise DeviceLost(self.ending) from None
        except BaseException:
            self.end("The simulator was interrupted in a call, and has been ended.")
            raise
        failure, result = decode(answer, lambda number: Remote(number, self._dropped))
        if failure is not None:
            raise failure
        return result

    def end(self, why: str) -> None:
        """It may be called from another thread, whose request then fails."""
        self.ending = self.ending or why
        if self._child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()

    def close(self) -> None:
        self.end("The simulator is closed.")
        self._connection.close()
        self._lifeline.close()

    def _wait(self, timeout: float | None) -> None:
        start = time.monotonic()
        while not self._connection.poll(min(_POLL_SECONDS, timeout or _POLL_SECONDS)):
            if timeout is not None and time.monotonic() - start >= timeout:
                raise DeviceError(f"The simulator did not answer in {timeout:g} s. Raise the timeout.")
            self._waiting()

    def _last_words(self) -> str:
        status, log = self._child.wait(), self._log.read_text(errors="replace")
        if abort := abort_in(log):
            return (
                f"ttsim aborted with {abort}. It is stricter than a chip and lacks some instructions, so a card may "
                "well run this. docs/simulator.md lists its known gaps."
            )
        how = f"signal {-status}" if status < 0 else f"status {status}"
        return f"The simulator's process ended with {how}. {''.join(log.strip().splitlines()[-1:])}".strip()
