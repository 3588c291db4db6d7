"""The child process: the real ttnn on ttsim, answering the requests of a Channel."""

from __future__ import annotations

import fcntl
import os
import sys
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from tico.devices.ttnn.chips.chip import TtnnDevice
from tico.devices.ttnn.chips.mesh import TtnnMesh
from tico.devices.ttnn.chips.simulator.channel import decode, encode
from tico.errors import TicoError
from tico.program.steps import Call


class Worker:
    """A request names one of these methods, or else one of the Device's."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._numbers = count()
        self._is_capturing = False

    def start(self, mesh: tuple[int, int], can_trace: bool, fabric: bool) -> None:
        kind = TtnnDevice if mesh == (1, 1) else TtnnMesh
        self._device = kind("simulator", {}, can_trace=can_trace, mesh=mesh)
        self._device.open(fabric)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, resolved, options = self._device.bind(Call(name, args, kwargs, ()))
        result = function(*resolved, **options)
        if not self._is_capturing:  # ttnn queues calls, so an abort would be blamed on a later one
            self._device.synchronize()
        return result

    def begin_capture(self) -> Any:
        trace = self._device.begin_capture()
        self._is_capturing = True
        return trace

    def end_capture(self, trace: Any) -> None:
        self._is_capturing = False
        self._device.end_capture(trace)

    def answer(self, request: bytes) -> bytes:
        dropped, method, args = decode(request, self._objects.__getitem__)
        for number in dropped:
            del self._objects[number]
        try:
            return encode((None, (getattr(self, method, None) or getattr(self._device, method))(*args)), self._keep)
        except Exception as error:
            kind = type(error) if isinstance(error, TicoError | TypeError) else RuntimeError
            return encode((kind(str(error) or type(error).__name__), None), self._keep)

    def _keep(self, item: Any) -> int | None:
        if not type(item).__module__.startswith("ttnn"):
            return None
        number = next(self._numbers)
        self._objects[number] = item
        return number


def _end_with_parent(lifeline: int) -> None:
    """Have the system signal us when the parent's end of the pipe closes. A thread would wait behind a stuck kernel."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def serve(worker: Worker, requests: int, lifeline: int) -> None:
    _end_with_parent(lifeline)
    os.set_inheritable(requests, False)  # or a compiler that outlives an abort would keep the parent waiting
    connection = Connection(requests)
    while True:
        connection.send_bytes(worker.answer(connection.recv_bytes()))


if __name__ == "__main__":
    serve(Worker(), *map(int, sys.argv[1:]))
