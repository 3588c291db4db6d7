"""`timeout=`: a run goes to a thread of its own, so that the caller can give up on it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from tico.devices.ttnn.execution.executor import Executor, Hook, Read, describe
from tico.errors import DeviceError
from tico.program.steps import Call, Step

T = TypeVar("T")


class _GivenUp(Exception):
    """Ends a run that nobody waits for any more."""


def run_within(seconds: float, executor: Executor, run: Callable[[Hook], T], hook: Hook | None = None) -> T:
    """Call `run` with a hook to give `executor`, and wait at most `seconds` for its result."""
    device = executor.device
    outcome: Future[T] = Future()
    given_up = threading.Event()

    def after_step(step: Step, read: Read) -> None:
        # ttnn queues calls, so without waiting here a hang would be blamed on a later step.
        if isinstance(step, Call):
            device.synchronize()
        if given_up.is_set():
            raise _GivenUp
        if hook is not None:
            hook(step, read)

    def work() -> None:
        try:
            outcome.set_result(run(after_step))
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=work, name="tico-run", daemon=True)
    executor.current = next(iter(executor.program.steps), None)
    worker.start()
    try:
        wait([outcome], min(seconds, threading.TIMEOUT_MAX))
    finally:  # on Ctrl-C too
        if not outcome.done():
            given_up.set()
            device.abandon(worker)
            executor.may_write_states()
    if not given_up.is_set():
        return outcome.result()
    where = f"\n  in {describe(executor.current)}" if executor.current else ""
    raise DeviceError(
        f"The run timed out after {seconds:g} s on the {device.name} device. "
        f"If it is only slow, as a first run is while kernels compile, raise the timeout.{where}"
    )
