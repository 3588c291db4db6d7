"""`tt-export MODEL -o FILE`."""

import glob
import os
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout

from tico.circle import write_model
from tico.comparison.compare import Tolerance
from tico.comparison.expected import Expected, rounding_noise, run_module, save_golden
from tico.errors import InputError
from tico.export.capture.torch_export import explain
from tico.export.convert import convert, convert_from_exported_program
from tico.export.signature import make_optional
from tico.loading.checkpoint_files import files_of
from tico.loading.checkpoints import split_part
from tico.loading.model_file import split_name
from tico.loading.subject import Subject
from tico.runtime.circle_model import CircleModel, is_tflite, open_model
from tico.support.files import PathLike, staged, together
from tico.support.terminal import doing
from tico.verification.golden import Verification
from tico.verification.report import Report

_FAINT = 1e-2
_IN_A_HUB_FOLDER = ("model.safetensors", "model-*.safetensors", "*.bin", "*.json", "*.txt", "*.model", "*.jinja")


class Mismatch(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


def exported(subject: Subject, disable: Collection[str] = (), trace_passes: bool = False) -> CircleModel:
    doing("Exporting")
    with redirect_stdout(sys.stderr):  # what the model prints is not our result
        if subject.program is not None:
            return convert_from_exported_program(subject.program, disable=disable, trace_passes=trace_passes)
        examples = subject.args, subject.kwargs, subject.dynamic_shapes
        try:
            model = convert(subject.module, *examples, disable=disable, trace_passes=trace_passes)
        except SystemExit as error:  # or its status would pass for ours
            raise explain(error, "forward() ends the program") from error
    make_optional(open_model(model).main, subject.defaults)
    return model


def source_files(model: str, weights: str | None) -> list[str | None]:
    """The files that loading `model` may read."""
    file, folder = split_name(model)[0], model.removeprefix("hf:")
    if os.path.isdir(folder):
        patterns = [os.path.join(glob.escape(folder), name) for name in _IN_A_HUB_FOLDER]
    else:
        patterns = [os.path.join(glob.escape(os.path.dirname(file)), "*.py")]
    checkpoint = files_of(split_part(weights)[0]) if weights else []
    return [file, *checkpoint, *(path for pattern in patterns for path in glob.glob(pattern))]


def runnable(subject: Subject) -> Subject:
    if not subject.can_run:
        raise InputError("The .pt2 has no example inputs, so PyTorch has nothing to run. Save it with them.")
    return subject


def _is_faint(expected: Expected) -> bool:
    """Whether some result may be nothing but rounding error."""
    floats = (tensor for tensor in expected.calls[0].values() if tensor.is_floating_point() and tensor.numel())
    return any(0 < tensor.abs().max() < _FAINT for tensor in floats)


def save(
    model: CircleModel,
    subject: Subject,
    output: str,
    verify: bool = True,
    golden: str | None = None,
    tolerance: Tolerance | None = None,
    check_more: Callable[[PathLike], Report] | None = None,
) -> Report | None:
    """Write the file, and with `verify` compare it with PyTorch. On a Mismatch, any earlier files stay."""
    if golden is not None and os.path.realpath(golden) == os.path.realpath(output):
        raise InputError(f"{output} is named for both the model and its golden file. Choose two names.")
    examples, report = (subject.args, subject.kwargs), None
    with together(), staged(output) as draft:
        doing(f"Writing {output}")
        with open(draft, "wb") as file:
            write_model(open_model(model), file, tflite=is_tflite(output))
        expected = None
        if verify and subject.can_run:
            verification = Verification(draft, {"device": "cpu"}, tolerance, passes=open_model(model).passes)
            report, expected = verification.beyond_the_example(subject.module, examples), verification.expected
            if report.passed and check_more is not None:
                report.outputs += check_more(draft).outputs
            if not report.passed:
                raise Mismatch(report)
        if golden is not None:
            made = open_model(model)
            expected = expected or run_module(runnable(subject).module, made, examples)
            if not expected.noise and _is_faint(expected):
                expected.noise = rounding_noise(subject.module, made, examples, expected.calls[0])
            save_golden(golden, made.main, expected)
    return report
