"""The thread that runs a scheduler, for callers on other threads."""

from __future__ import annotations

import os
import threading

from tico.errors import DeviceError, InputError
from tico.generation.engine.request import Request
from tico.generation.engine.scheduler import Scheduler


class Worker:
    """It owns the scheduler's loaded model, and closes it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._changed = threading.Condition()
        self._arrivals: list[Request] = []
        self._is_closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tico-engine", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._arrivals) + len(self.scheduler.waiting)

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def submit(self, *requests: Request) -> None:
        if self._process != os.getpid():
            raise DeviceError(
                "This process was forked after the Engine was opened, and lacks its thread. Open another."
            )
        with self._changed:
            if self._is_closed:
                raise InputError("The Engine is closed. Open another with tico.Engine().")
            self._arrivals += requests
            self._changed.notify()

    def close(self) -> None:
        """Requests that have not ended are cancelled."""
        if self._process == os.getpid():
            with self._changed:
                self._is_closed = True
                self._changed.notify()
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _run(self) -> None:
        scheduler, failure = self.scheduler, None
        try:
            while self._await_work():
                with scheduler.runner.loaded.lock:
                    scheduler.step()
        except BaseException as error:  # no caller may be left waiting
            failure = error
        with self._changed:
            self._is_closed = True
            self._await_work()
        scheduler.end_all(failure)
        scheduler.runner.loaded.close()

    def _await_work(self) -> bool:
        scheduler = self.scheduler
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._arrivals or scheduler.running or scheduler.waiting)
            for request in self._arrivals:
                scheduler.add(request)
            self._arrivals = []
            return not self._is_closed
