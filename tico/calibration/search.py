"""`tico.choose_precision`: order the cheaper precisions by their harm for a saved second, and bisect."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from tico import lowering
from tico.calibration.times import Use, uses_by_module
from tico.calibration.weights import PASSES, TABLE, Group, groups_of
from tico.comparison.compare import Tolerance, compare
from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.errors import InputError
from tico.ir import Model
from tico.program import precision
from tico.program.cost.estimate import estimate
from tico.program.target import target_of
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
_PRECISIONS = ("bf16", "bfp8", "fast", "bfp4")
_SECONDS_FOR_A_BIT = 0.05 / 8 / target_of().dram_bytes_per_second
"""Memory is worth a little too, so a weight shrinks even where that saves no time."""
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
    time: float
    """The estimated time on a card, as a share of that in bf16."""


class _Option(NamedTuple):
    """One precision for one Group."""

    name: str
    harm: float
    bits: float
    seconds: float

    @property
    def cost(self) -> float:
        return self.seconds + self.bits * _SECONDS_FOR_A_BIT


def choose_precision(model: CircleModel, calibration: Iterable[Any], min_pcc: float = MIN_PCC) -> dict[str, str]:
    """Give each layer the quickest precision that keeps every output's PCC at `min_pcc` or more, on the emulator.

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
    graph = graph_for(model.main, sizes_of(model.main, samples[0]))
    uses = {name: uses_by_module(graph, model.state, name) for name in _PRECISIONS}
    options = [_options(group, uses) for group in groups]
    # Where few directions carry the error, a measurement can be lucky. So the estimate has to fit too.
    steps = _steps(groups, options, allowed - loss)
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
    chosen = (formats[min(group.modules)] for group in groups)
    bits = sum(option.bits for name, own in zip(chosen, options) for option in own if option.name == name)
    before, after = (_seconds(model, samples[0], each) for each in ({"": "bf16"}, formats))
    return Choice(formats, 1 - loss, _share(bits, sum(own[0].bits for own in options)), _share(after, before))


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 1.0


def _seconds(model: Model, sample: Sample, formats: Mapping[str, str]) -> float:
    options = checked_options(model, formats)
    program = lowering.lower(graph_for(model.main, sizes_of(model.main, sample)), options, model.state)
    return estimate(program, options.target)["seconds"]


def _options(group: Group, uses: Mapping[str, Mapping[str, Use]]) -> list[_Option]:
    """bf16 comes first."""
    own = {name: [uses[name].get(module, Use()) for module in group.modules] for name in _PRECISIONS}
    harm = group.harm
    table = harm[TABLE] * any(use.takes_table for use in own["fast"])
    harms = {"bf16": (0.0, "bf16")}
    if group.elements:
        harms |= {"bfp8": (harm["bfp8"], "bfp8"), "bfp4": (harm["bfp4"] + harm[PASSES], "bfp4")}
    if any(use.is_fast for use in own["fast"]):
        harms["fast"] = harm["bfp8"] + harm[PASSES] + table, "bfp8"
    return [
        _Option(name, total, group.elements * _BITS[weights], sum(use.seconds for use in own[name]))
        for name, (total, weights) in harms.items()
    ]


def _frontier(options: Sequence[_Option]) -> Iterator[tuple[float, str, float]]:
    """From bf16 on, always the move that does the least harm for what it saves: that price, its name, and its harm."""
    now = options[0]
    while prices := {x: max(x.harm - now.harm, 0) / (now.cost - x.cost) for x in options if x.cost < now.cost}:
        best = min(prices, key=lambda option: (prices[option], option.cost))
        yield prices[best], best.name, max(best.harm - now.harm, 0)
        now = best


def _steps(groups: Sequence[Group], options: Sequence[Sequence[_Option]], budget: float) -> list[tuple[Group, str]]:
    """Moves of a group to a cheaper precision, the least harm for a saved second first, up to a loss of `budget`."""
    priced = []
    for group, own in zip(groups, options):
        highest = 0.0
        for price, name, harm in _frontier(own):
            highest = max(highest, price)
            priced.append((highest, group, name, harm / 2))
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
