"""`tt-export MODEL --quantize`: the float export is held to PyTorch first, and then what rounding costs is measured."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tico.calibration.quantization import GROUP_SIZE, calls_of, quantized
from tico.calibration.search import flat_sample
from tico.comparison.compare import Comparison, Tolerance, compare
from tico.generation import settings
from tico.generation.probing import ordinary_tokens
from tico.generation.seq2seq.trial import logits_of_file, usual_trial
from tico.generation.text import tokenizer_of
from tico.generation.tokens import decode, prefill
from tico.ir import Model
from tico.ir.quantized import quantized_weights
from tico.jobs.describe import size_text
from tico.loading.subject import Subject
from tico.loading.tensor_files import read_inputs
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.loaded import LoadedModel
from tico.runtime.session import Session
from tico.support.terminal import doing

_MEASURE_ONLY = Tolerance(max_error=math.inf, rel_l2=math.inf, min_pcc=-1.0)
_CALIBRATION_TOKENS = _STEPS = 64
_SEQ2SEQ_STEPS = 32
_OTHER_TEXT = (
    "Bread needs only flour, water, salt and yeast. Mix them in a large bowl, and leave the dough in a warm place till "
    "it has doubled in size. Then shape it into a loaf, let it rise again, and bake it in a hot oven for about forty "
    "minutes. It is done when the crust is brown and the bottom sounds hollow. "
)
"""The cost is measured on another text than the one that calibrates."""


@contextmanager
def float_target(output: str, is_quantized: bool) -> Iterator[str]:
    """Where the float model is written to be checked."""
    if not is_quantized:
        yield output
        return
    with tempfile.TemporaryDirectory(prefix="tt-export-", ignore_cleanup_errors=True) as folder:
        yield os.path.join(folder, os.path.basename(output))


def _stored(model: Model) -> str:
    sizes = {}
    for graph in (graph for entry in model.entries.values() for graph in entry.graph.graphs()):
        for value, node in quantized_weights(graph).items():
            assert node.inputs[0].data
            sizes[node.inputs[0].data.key] = (
                int(node.output.numel) * value.dtype.itemsize
            )  # the last has the model's own dtype
    return f"{len(sizes)} weight{'s' * (len(sizes) != 1)}, which took {size_text(sum(sizes.values()))},"


def _read_text(loaded: LoadedModel) -> None:
    if settings.SEQ2SEQ in loaded.model.settings:
        logits_of_file(loaded, *usual_trial(loaded.model, _SEQ2SEQ_STEPS))
        return
    count = min(_CALIBRATION_TOKENS, settings.settings_of(loaded.model).room_of_signatures)
    prefill(Session(loaded), ordinary_tokens(tokenizer_of(loaded.model), count).tolist())


def _logits_on_text(model: Model) -> Tensor:
    if settings.SEQ2SEQ in model.settings:
        source, answer = usual_trial(model, _SEQ2SEQ_STEPS, _OTHER_TEXT)
        with LoadedModel(model, "cpu") as loaded:
            return logits_of_file(loaded, source, answer)
    tokens = tokenizer_of(model).encode(_OTHER_TEXT).ids[
        : min(_STEPS, settings.settings_of(model).room_of_signatures)
    ] or [0]
    with LoadedModel(model, "cpu") as loaded:
        session = Session(loaded)
        first = prefill(session, tokens[:1])
        return torch.stack([first, *(decode(session, token, place) for place, token in enumerate(tokens[1:], 1))])


def _cost_in_tokens(floats: Model, rounded: Model) -> list[str]:
    expected, actual = (_logits_on_text(model).float().log_softmax(-1) for model in (floats, rounded))
    same = int((expected.argmax(-1) == actual.argmax(-1)).sum())
    divergence = float((expected.exp() * (expected - actual)).nan_to_num(0).sum(-1).mean())
    return [
        f"On cpu, the top token is the float model's at {same} of {len(expected)} steps of a plain text "
        f"({same / len(expected):.0%}). The mean KL divergence is {divergence:.2g}."
    ]


def _cost_text(found: Comparison) -> str:
    if not found.passed or "float" not in found.type:
        return found.failure or "equal"
    return f"relative L2 error {found.rel_l2:.2g}, largest error {found.max_rel_error:.2g}, PCC {found.pcc:.5f}"


def _cost_in_outputs(floats: Model, rounded: Model, samples: Sequence[Sequence[Tensor]], inputs: str) -> list[str]:
    def outputs(model: Model) -> list[Tensor]:
        with LoadedModel(model, "cpu") as loaded:
            return [torch.cat([x.flatten() for x in each]) for each in zip(*calls_of(samples)(loaded))]

    found = [compare(*item, _MEASURE_ONLY) for item in zip(floats.main.output_names, outputs(rounded), outputs(floats))]
    return [f"On cpu, against the float model on {inputs}:", *(f"  {x.name}: {_cost_text(x)}" for x in found)]


def save_quantized(
    converted: CircleModel, subject: Subject, output: str, name: str, group_size: int | None, calibration: Sequence[str]
) -> str:
    """Write the file with its weights in the format `name`, and say what that cost."""
    floats, group_size = open_model(converted), GROUP_SIZE if group_size is None else group_size
    samples = [read_inputs(floats.main, [path]) for path in calibration]
    generates = floats.settings.keys() & {settings.TOPIC, settings.SEQ2SEQ}
    if generates:
        rounded = quantized(floats, name, group_size, _read_text)
    else:
        if not samples and subject.can_run:
            samples = [flat_sample(floats, subject.args, subject.kwargs)]
        rounded = quantized(floats, name, group_size, calls_of(samples))
    doing("Measuring the cost in accuracy")
    if generates:
        cost = _cost_in_tokens(floats, rounded)
    elif samples:
        cost = _cost_in_outputs(floats, rounded, samples, "the calibration inputs" if calibration else "the example")
    else:
        cost = ["The cost in accuracy is not known, as there is no example. Give --calibration."]
    doing(f"Writing {output}")
    CircleModel(rounded).save(output)
    return "\n  ".join([f"Quantised {_stored(rounded)} to {name}.", *cost])
