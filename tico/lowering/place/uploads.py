"""An input is reordered on the host, while it is converted, and not by calls on the device.

    Before: x = upload(image); y = permute(x, (0, 2, 3, 1))
    After:  y = upload(image.permute(0, 2, 3, 1))

The device moves a row-major tensor row by row, and the rows of an NHWC image are three numbers long.
"""

from __future__ import annotations

from dataclasses import replace

from tico.program.specs import ROW_MAJOR
from tico.program.steps import Call, Program, Step, Upload


def reorder_on_the_host(program: Program) -> None:
    readers = program.readers()
    folded: set[Step] = set()
    for upload in (step for step in program.steps if isinstance(step, Upload) and step.result.layout is ROW_MAJOR):
        chain, last = [], upload.result
        while len(readers[last]) == 1 and isinstance(call := readers[last][0], Call) and _only_reorders(call):
            chain.append(call)
            last = call.results[0]
        permutes = [(call.args[0].shape, tuple(call.args[1])) for call in chain if call.function == "ttnn.permute"]
        if permutes:
            last.spec = replace(last.spec, fill=0)
            upload.result, upload.permutes = last, tuple(permutes)
            folded.update(chain)
    program.steps = [step for step in program.steps if step not in folded]


def _only_reorders(call: Call) -> bool:
    return call.function in ("ttnn.permute", "ttnn.reshape")
