"""`tt-export MODEL --precision`: what the file stores."""

from collections.abc import Sequence

from tico.calibration.search import MIN_PCC, choose, flat_sample
from tico.errors import InputError
from tico.loading.subject import Subject
from tico.loading.tensor_files import read_inputs
from tico.program import precision
from tico.runtime.circle_model import CircleModel, open_model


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
        f"  The matrices take {choice.size:.0%} of their bf16 size. On the emulator the PCC is at least "
        f"{choice.pcc:.5f} on {inputs}."
    )
