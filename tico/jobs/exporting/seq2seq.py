"""Holding the file of an encoder-decoder to PyTorch."""

from typing import Any

from tico.comparison.compare import TOLERANCES, Tolerance, compare, given_bounds
from tico.comparison.trial import tolerance_name
from tico.errors import InputError
from tico.generation.seq2seq.trial import logits_of_file, logits_of_module, usual_trial
from tico.ir import Model
from tico.runtime.loaded import LoadedModel
from tico.support.terminal import doing
from tico.verification.kernels import add_kernels, checking_calls
from tico.verification.report import Report

_STEPS = 5


def check_seq2seq(module: Any, model: Model, tolerance: Tolerance, layers: bool, device: str, **options: Any) -> Report:
    """Compare the first steps of a given answer with one forward pass. The arguments are as in `check_generation`."""
    source, answer = usual_trial(model, _STEPS)
    if not module.config.is_encoder_decoder or (module.main_input_name != "input_ids") != source.is_floating_point():
        raise InputError(f"The file holds another kind of encoder-decoder than {type(module).__name__}.")
    doing("Running PyTorch")
    expected, noise = logits_of_module(module, source, answer)
    doing(f"Running the file on {device}")
    with LoadedModel(model, device, **options) as loaded, checking_calls(loaded, layers) as checks:
        precisions = loaded.precisions
        tolerance = Tolerance(**given_bounds(TOLERANCES[tolerance_name(model, precisions)]) | given_bounds(tolerance))
        outputs = [compare("logits", logits_of_file(loaded, source, answer), expected, tolerance, noise)]
    report = Report(loaded.device, outputs, "", " and ".join(precisions), tolerance)
    add_kernels(report, checks)
    return report
