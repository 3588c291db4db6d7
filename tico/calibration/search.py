"""`tico.choose_precision`: order the ways to shrink the weights by their harm, and bisect on the emulator."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from tico import lowering
from tico.calibration.weights import SMALLER, Group, groups_of
from tico.comparison.compare import Tolerance, compare
from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.errors import InputError
from tico.ir import Model
from tico.program import precision
from tico.runtime.choice import checked_options
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.inputs import as_tensor, graph_for, sizes_of
from tico.runtime.loaded import LoadedModel
from tico.runtime.structure import bind
from tico.support.arguments import as_call
from tico.support.terminal import doing

Sample = Sequence[Tensor]

MIN_PCC = 0.99
_BITS = {"bf16": 16, "bfp8": 8.5, "bfp4": 4.5}
_MOST_GRADIENTS = 4
_SHARE = 0.25
"""Calibration may use this share of the error that the bound allows beyond bf16's. The rest is for unseen inputs."""
_MEASURE_ONLY = Tolerance(max_error=math.inf, rel_l2=math.inf, min_pcc=-1.0)


class BoundMissed(InputError):
    """Even bf16 does not keep the bound."""


@dataclass(frozen=True)
class Choice:
    formats: dict[str, str]
    pcc: float
    """The worst PCC over the calibration inputs and the outputs, on the emulator."""
    size: float
    """The weights' size, as a share of their size in bf16."""


def choose_precision(model: CircleModel, calibration: Iterable[Any], min_pcc: float = MIN_PCC) -> dict[str, str]:
    """Give each weight the smallest format that keeps every output's PCC at `min_pcc` or more, on the emulator.

    The choice is returned by module path and kept in `model`: `save` writes it, and `tico.load` uses it.

    Args:
        calibration: Inputs like those that the model will get. Each is a tuple of arguments, a mapping of keyword
            arguments, or the one tensor that the model takes.
    """
    if not isinstance(model, CircleModel):
        raise InputError("choose_precision keeps its choice in a CircleModel. Pass tico.CircleModel.load(path).")
    if isinstance(calibration, Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise InputError("calibration is a list with one item for each call of the model. Put a single one in a list.")
    opened = open_model(model)
    return choose(opened, [flat_sample(opened, item) for item in calibration], min_pcc).formats


def flat_sample(model: Model, item: Any, kwargs: Mapping[str, Any] | None = None) -> list[Tensor]:
    given = bind(model.main, *(as_call((), item) if isinstance(item, Mapping) else as_call(item, kwargs)))
    return [as_tensor(tensor, value) for tensor, value in zip(given, model.main.graph.inputs)]


def choose(model: Model, samples: Sequence[Sample], min_pcc: float) -> Choice:
    if not (isinstance(min_pcc, int | float) and 0 < min_pcc < 1):
        raise InputError(f"min_pcc is {min_pcc!r}. Give a number between 0 and 1, such as 0.99.")
    if not samples:
        raise InputError("Choosing a precision needs calibration inputs, and got none. Give some like the real ones.")
    trial = _Trial(model, samples)
    loss = trial.loss({"": "bf16"}, math.inf)
    if loss > 1 - min_pcc:
        found = "integers or NaNs differ" if loss == math.inf else f"the PCC is {1 - loss:.6f}"
        raise BoundMissed(
            f"With every weight in bf16, {found} on the emulator, so nothing smaller can keep {min_pcc}. "
            "Lower the bound, or use precision fp32."
        )
    allowed = loss + _SHARE * (1 - min_pcc - loss)
    groups = groups_of(model, samples[:: math.ceil(len(samples) / _MOST_GRADIENTS)])
    # Where few directions carry the error, a measurement can be lucky. So the estimate has to fit too.
    steps = _steps(groups, allowed - loss)
    good, middle, bad = 0, len(steps), len(steps) + 1
    while bad - good > 1:
        doing(f"Choosing precisions: {bad - good} candidates left")
        if (found_loss := trial.loss(_formats(groups, steps[:middle]), allowed)) <= allowed:
            good, loss = middle, found_loss
        else:
            bad = middle
        middle = (good + bad) // 2
    formats = _formats(groups, steps[:good])
    precision.store(model, formats, min_pcc=min_pcc)
    bits = sum(group.elements * _BITS[formats[min(group.modules)]] for group in groups)
    return Choice(formats, 1 - loss, bits / 16 / sum(group.elements for group in groups) if groups else 1.0)


def _steps(groups: Sequence[Group], budget: float) -> list[tuple[Group, str]]:
    """Moves of a group to its next smaller format, the least harm for a saved bit first, up to a loss of `budget`."""
    priced = []
    for group in groups:
        price = 0.0
        for wider, smaller in pairwise(("bf16", *SMALLER)):
            harm = group.harm[smaller] - group.harm.get(wider, 0.0)
            price = max(price, harm / (max(group.elements, 1) * (_BITS[wider] - _BITS[smaller])))
            priced.append((price, group, smaller, max(harm, 0.0) / 2))
    priced.sort(key=lambda step: step[0])
    totals = accumulate(loss for *_, loss in priced)
    return [(group, name) for (_, group, name, _), total in zip(priced, totals) if total <= budget]


def _formats(groups: Sequence[Group], steps: Sequence[tuple[Group, str]]) -> dict[str, str]:
    """Every module is named, so that none takes its parent's format."""
    every = [*((group, "bf16") for group in groups), *steps]
    return {"": "bf16"} | {module: name for group, name in every for module in sorted(group.modules)}


class _Trial:
    """Runs the samples on one emulator, so that a weight that keeps its format is not rounded again."""

    def __init__(self, model: Model, samples: Sequence[Sample]) -> None:
        self._model, self._cases = model, []
        with LoadedModel(model, device="cpu", precision="bf16") as loaded:
            for sample in samples:
                loaded.reset()
                self._cases.append((sample, loaded.run(model.main, sample)))
        self._store = Store(Emulator())
        self._executor: Executor | None = None

    def loss(self, formats: Mapping[str, str], allowed: float) -> float:
        """The worst 1 - PCC, or the first that is beyond `allowed`."""
        entry, options, worst = self._model.main, checked_options(self._model, formats), 0.0
        prepared_for = None
        for sample, expected in self._cases:
            if (sizes := sizes_of(entry, sample)) != prepared_for:
                program = lowering.lower(graph_for(entry, sizes), options, self._model.state)
                self._executor, prepared_for = Executor(program, self._store), sizes
            assert self._executor is not None
            self._store.reset()
            worst = max([worst, *map(_loss, self._executor(sample), expected)])
            if worst > allowed:
                break
        return worst


def _loss(actual: Tensor, expected: Tensor) -> float:
    """1 - PCC. PCC ignores scale and offset, so the loss is at least that of noise with the same relative error."""
    found = compare("", actual, expected, _MEASURE_ONLY)
    return max(1 - found.pcc, found.rel_l2**2 / 2) if found.passed else math.inf
