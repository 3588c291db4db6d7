"""What to tell the user when a device fails, and letting go of what the failure holds."""

from __future__ import annotations

import re
import traceback

from tico.devices.ttnn.device import reason_of
from tico.errors import DeviceError
from tico.program.steps import Call

_ADVICE = {
    r"Out of Memory.* DRAM buffer": (
        "The device's DRAM is full. Close other sessions on it, use a smaller batch or input, "
        'or use precision="bfp8", which halves the matrices.'
    ),
    r"Out of Memory.* L1|clash with L1 buffers|beyond max L1 size": (
        "The cores' L1 memory is too small for this call. Use a smaller batch or input, "
        "or free the tensors that other code keeps in L1."
    ),
    r"can't allocate memory|bad_alloc|MemoryError": "The host's memory is full. Use a smaller batch or input.",
}
_NOT_THE_CALLS_FAULT = r"(?i)Out of Memory.* DRAM buffer|can't allocate memory|bad_alloc|timed? ?out|\bh[au]ng"


class CallRefused(DeviceError):
    """ttnn turned a call down before it started it, and the device is as usable as before."""

    call: Call
    reason: str


def failure_of(call: Call, error: Exception, message: str) -> DeviceError:
    """The error for a call's first run. ttnn's checks and its compiler both raise RuntimeError."""
    if not isinstance(error, RuntimeError) or re.search(_NOT_THE_CALLS_FAULT, reason_of(error)):
        return DeviceError(message)
    refusal = CallRefused(message)
    refusal.call, refusal.reason = call, " ".join(reason_of(error).split())
    return refusal


def advice_on(error: Exception) -> str:
    """A line to add to the message, if the cause is a known one."""
    return next((f"\n{advice}" for sign, advice in _ADVICE.items() if re.search(sign, reason_of(error))), "")


def drop_locals(error: BaseException) -> None:
    """A traceback that someone keeps, as a notebook does, would keep its frames' tensors on the device."""
    traceback.clear_frames(error.__traceback__)
