"""`tt-export MODEL -o FILE`."""

import sys
from collections.abc import Collection
from contextlib import redirect_stdout

from tico.circle import write_model
from tico.circle_model import CircleModel, is_tflite, open_model
from tico.export.convert import convert, convert_from_exported_program
from tico.files import staged
from tico.loading.subject import Subject
from tico.verification.golden import Report, verify


class Mismatch(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


def exported(subject: Subject, disable: Collection[str] = (), trace_passes: bool = False) -> CircleModel:
    with redirect_stdout(sys.stderr):  # what the model prints is not our result
        if subject.program is not None:
            return convert_from_exported_program(subject.program, disable=disable, trace_passes=trace_passes)
        return convert(subject.module, subject.args, subject.kwargs, disable=disable, trace_passes=trace_passes)


def save_verified(model: CircleModel, subject: Subject, output: str) -> Report:
    """Write the file and compare it with PyTorch. On a Mismatch, any earlier file stays."""
    with staged(output) as draft:
        with open(draft, "wb") as file:
            write_model(open_model(model), file, tflite=is_tflite(output))
        report = verify(subject.module, draft, subject.args, subject.kwargs)
        if not report.passed:
            raise Mismatch(report)
    return report
