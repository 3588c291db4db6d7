"""`tt-export MODEL --precision`: what the file stores, and whether that will do."""

from collections.abc import Sequence

from tico.calibration.search import MIN_PCC, choose, flat_sample
from tico.comparison.compare import Tolerance
from tico.errors import InputError
from tico.jobs.exporting.generation import check_generation
from tico.loading.subject import Subject
from tico.loading.tensor_files import read_inputs
from tico.program import precision
from tico.runtime.circle_model import CircleModel, is_tflite, open_model
from tico.verification.rehearsal import Passes, on_the_example, rehearse
from tico.verification.report import Report


def store_precision(
    converted: CircleModel,
    subject: Subject,
    asked: precision.Precision,
    calibration: Sequence[str],
    min_pcc: float | None,
) -> str:
    """Keep a precision in the model, and say which. Each calibration file holds the inputs of one call."""
    model = open_model(converted)
    if asked != "auto":
        if calibration or min_pcc is not None:
            raise InputError("--calibration and --min-pcc are for --precision auto. Add that, or leave them out.")
        if asked is precision.DEFAULT:
            return ""
        precision.store(model, asked)
        return f"Stored the precision: {precision.summary(precision.formats_for(model))}"
    samples = [read_inputs(model.main, [path]) for path in calibration]
    if not samples and subject.can_run:
        samples = [flat_sample(model, subject.args, subject.kwargs)]
    choice = choose(model, samples, MIN_PCC if min_pcc is None else min_pcc)
    inputs = f"{len(samples)} calibration input{'s' * (len(samples) > 1)}" if calibration else "the example input alone"
    return (
        f"Chose the precision: {precision.summary(choice.formats)}\n"
        f"  The matrices take {choice.size:.0%} of their bf16 size, and the estimated time is {choice.time:.0%} of "
        f"bf16's. On the emulator the PCC is at least {choice.pcc:.5f} on {inputs}."
    )


def try_precision(subject: Subject, path: str, for_generation: bool) -> str:
    """Run the written file on the emulator, and warn if it misses. Returns what else there is to say."""

    def generating() -> tuple[Report, Passes]:
        def check(tolerance: Tolerance, **options: precision.Precision) -> Report:
            return check_generation(subject.module, path, tolerance, False, "emulator", **options)

        return check(Tolerance()), lambda formats, tolerance: check(tolerance, precision=formats).passed

    if is_tflite(path):
        return ""
    examples = subject.args, subject.kwargs
    return rehearse(path, generating if for_generation else lambda: on_the_example(path, subject.module, examples))
