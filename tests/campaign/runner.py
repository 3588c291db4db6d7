"""Runs cases on one simulator after another, since an abort or a hang ends the simulator."""

import threading
import time
import warnings

import torch

from tests.campaign.journal import record_of
from tico import TicoError, TicoWarning
from tico.devices.backend import Options
from tico.devices.ttnn.chips.simulator import open_simulator
from tico.program.ledger import kind_of


def run_cases(cases, arch, journal, seconds):
    """Add each case to the journal, and yield its record. One that takes more than `seconds` counts as a hang."""
    device, chips = None, 0
    try:
        for case in cases:
            if device is None or case.chips != chips:
                if device is not None:
                    device.close()
                device, chips = open_simulator(_board(arch, case.chips)), case.chips
            start = time.monotonic()
            record = _run(case, device, {entry.kind for entry in journal.entries() if entry.chip == arch}, seconds)
            journal.add(record | {"seconds": round(time.monotonic() - start, 1)})
            yield record
            if record["status"] in ("aborted", "refused"):  # what such a call leaves behind is not to be trusted
                device.close()
                device = None
    finally:
        if device is not None:
            device.close()


def _board(arch, chips):
    return Options(arch=arch, mesh=(1, chips), parallel="tensor" if chips > 1 else "data")


def _run(case, device, confirmed, seconds):
    watchdog = threading.Timer(seconds, device.end, [f"The case did not end in {seconds:g} s."])
    watchdog.start()
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", TicoWarning)
            checks, failure = case.run(device, confirmed)
    except TicoError as error:
        return record_of(case, device, "aborted" if device.is_lost else "refused", " ".join(str(error).split()))
    finally:
        watchdog.cancel()
    wrong = (f"{kind_of(c.call)}: {c.failure} (relative L2 {c.kernel_error:.3g})" for c in checks if c.failure)
    failure = next(wrong, failure)
    return record_of(case, device, "wrong" if failure else "passed", failure, checks)
