"""Probes a Program in a child process, so that a call that ends or hangs the process is found too."""

from __future__ import annotations

import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from tico.devices.ttnn.device import DeviceLost
from tico.errors import DeviceError, TicoError
from tico.standalone.cases import Problem
from tico.standalone.probe import Probe

Setup = Callable[[], tuple[Any, Any, Any]]
"""Gives the Program, its inputs and the opened Device. It is called in the child, so it has to pickle."""


def scan(setup: Setup, with_weights: bool = False, timeout: float | None = None) -> Iterator[Problem]:
    """After a crash it starts again, without that call. `timeout` is for each call."""
    skipped: set[str] = set()
    while True:
        problems, crash = _attempt(setup, with_weights, timeout, skipped)
        if crash is None:
            yield from problems
            return
        signature, problem = crash
        skipped.add(signature)
        yield problem


def _attempt(
    setup: Setup, with_weights: bool, timeout: float | None, skipped: set[str]
) -> tuple[list[Problem], tuple[str, Problem] | None]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, setup, with_weights, skipped))
    child.start()
    sender.close()
    problems: list[Problem] = []
    current = None
    try:
        while receiver.poll(current and timeout):
            tag, content = pickle.loads(receiver.recv_bytes())
            if tag == "done":
                child.join(timeout)
                return problems, None
            if tag == "error":
                raise content
            if tag == "lost" and current is not None:
                current[1].reason = content
                return problems, current
            if tag == "lost":
                raise DeviceError(content)
            if tag == "found":
                problems.append(content)
            else:
                current = content
        ending = f"The call did not return in {timeout:g} s"
    except EOFError:
        child.join()
        status = child.exitcode or 0
        ending = f"The process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"
    finally:
        child.kill()
        child.join()
        receiver.close()
    if current is None:
        raise DeviceError(f"{ending} before the first call. `tt-export doctor` tests the devices.")
    current[1].reason = ending
    return problems, current


def _child(sender: Connection, setup: Setup, with_weights: bool, skipped: set[str]) -> None:
    def send(tag: str, content: Any = None) -> None:
        # Plain pickle: multiprocessing's own would share tensors with a process that is about to end.
        sender.send_bytes(pickle.dumps((tag, content)))

    try:
        program, inputs, device = setup()
        with closing(device):
            found, starting = lambda problem: send("found", problem), lambda *call: send("starting", call)
            Probe(program, device, found, starting, skipped, with_weights)(inputs)
    except Exception as error:
        with suppress(BrokenPipeError):
            if isinstance(lost := error.__cause__ or error, DeviceLost):
                return send("lost", str(lost))
            send("error", error if isinstance(error, TicoError) else DeviceError(f"{type(error).__name__}: {error}"))
    else:
        send("done")
