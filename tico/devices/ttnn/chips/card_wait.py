"""Waiting for a card that is busy, with a message and a time limit.

ttnn waits for a busy card for ever, and holds Python's global lock meanwhile, so no thread and no Ctrl-C can end
that. We wait before ttnn is asked, and leave whatever has to happen while it opens the card to child processes.
"""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tico.devices.ttnn.chips.driver import Card, busy_text, free_card
from tico.devices.ttnn.device import RESET_ADVICE
from tico.errors import DeviceError

_POLL_SECONDS = 0.2
_SECONDS_TO_NOTICE = 2.0
_USUAL_OPENING_SECONDS = 8.0
_UNSEEN_HOLDER = "A process that cannot be seen from here, such as one in another container, may hold the card"

_TRIAL = "import ttnn; print(flush=True); ttnn.close_device(ttnn.open_device(device_id=0))"
_NOTICE = """
import select, sys
if not select.select([sys.stdin], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr)
"""


def wait_until_free(cards: list[Card], timeout: float | None) -> None:
    start, is_told = time.monotonic(), False
    while busy := busy_text(cards):
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            raise DeviceError(f"Opening timed out after {timeout:g} s: {busy}. {_busy_advice()}")
        if waited >= _SECONDS_TO_NOTICE and not is_told:
            print(f"tico: waiting, since {busy}. {_busy_advice()}", file=sys.stderr, flush=True)
            is_told = True
        time.sleep(_POLL_SECONDS)


def _busy_advice() -> str:
    advice = "That may be someone else's work, and it keeps the card until it exits."
    if (card := free_card()) is None:
        return advice
    return f"{advice} Card {card.device_id} is free: device_id={card.device_id} or --device-id chooses it."


def require_opening_within(timeout: float, environment: Mapping[str, str]) -> None:
    """Have a child open and close the card, since a child can be ended. Its errors are left for our own attempt."""
    quiet = {**environment, "TT_LOGGER_LEVEL": "off"}
    command, nothing = [sys.executable, "-c", _TRIAL], subprocess.DEVNULL
    with subprocess.Popen(command, env=quiet, stdin=nothing, stdout=subprocess.PIPE, stderr=nothing) as child:
        try:
            assert child.stdout is not None
            child.stdout.readline()  # importing ttnn does not count
            child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise DeviceError(
                f"Opening timed out after {timeout:g} s. If it is only slow, raise the timeout. "
                f"{_UNSEEN_HOLDER}. {RESET_ADVICE}"
            ) from None
        finally:
            child.kill()


@contextmanager
def notice_if_slow() -> Iterator[None]:
    message = f"tico: the card is still opening after {_USUAL_OPENING_SECONDS:g} s. {_UNSEEN_HOLDER}."
    command = [sys.executable, "-I", "-S", "-c", _NOTICE, str(_USUAL_OPENING_SECONDS), message]
    # Its input closes if we are killed. In a session of its own, it does not get our Ctrl-C.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as child:
        try:
            yield
        finally:
            child.kill()
