"""Comparing a file with its module beyond the example: calls in a row, on other values and at other sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tico.comparison.compare import Comparison
from tico.comparison.expected import Expected, Results, StructureDiffers, call_module, inputs_of, rounding_noise
from tico.comparison.trial import Trial
from tico.comparison.variations import example_sizes, resized, unbounded, varied, without_indices
from tico.errors import TicoError
from tico.ir import Entry, Model
from tico.ir.dims import as_linear
from tico.runtime.inputs import describe
from tico.runtime.loaded import LoadedModel
from tico.support.arguments import Examples
from tico.support.memory import Memory, remembered, restored

_CALLS, _CALLS_WITH_STATE = 2, 5
"""At the example's sizes and within its range. One more leaves that range."""
_NUDGE = 8
"""In units of the last place: about as far as another order of summation moves a value."""


@dataclass
class _Call:
    examples: Examples
    expected: Results
    outputs: list[Tensor]
    structure: str = ""


@dataclass
class Series:
    """Calls in a row, up to the first that goes wrong."""

    calls: list[Examples]
    faults: list[Comparison] = field(default_factory=list)


def _takes(entry: Entry, examples: Examples, sizes: dict[str, int]) -> bool:
    try:
        example_sizes(entry, resized(entry, examples, sizes))
    except TicoError:
        return False
    return True


def _other_sizes(entry: Entry, examples: Examples) -> list[dict[str, int]]:
    """Each dynamic dimension at its smallest and at a larger size, and then all at their smallest."""
    sizes = example_sizes(entry, examples)
    symbols = {linear[0] for value in entry.graph.inputs for dim in value.shape if (linear := as_linear(dim))}
    smallest = {one.name: one.low for one in sorted(symbols, key=str)}
    trials = []
    for name, low in smallest.items():
        size = sizes[name]
        # The model may take only some sizes, such as multiples of 8, or none above the example's.
        others = (other for other in (size + 3, size + 1, 2 * size, size - 1, size // 2) if other >= low)
        other = next((other for other in others if _takes(entry, examples, {name: other})), size)
        trials += [{name: low}, {name: other}]
    trials += [smallest] * (len(smallest) > 1)
    return [trial for trial in trials if {**sizes, **trial} != sizes and _takes(entry, examples, trial)]


def _not_finite(results: Results) -> set[str]:
    return {name for name, tensor in results.items() if not tensor.isfinite().all()}


def _nudged(examples: Examples) -> Examples:
    generator = torch.Generator().manual_seed(0)

    def nudged(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        step = torch.randn(x.shape, generator=generator, device="cpu").to(x) * torch.finfo(x.dtype).eps
        return torch.where(x == x.round(), x, x * (1 + step * (_NUDGE if x.dtype.itemsize > 2 else 1)))

    return pytree.tree_map_only(Tensor, nudged, examples)


class Further:
    """`trial` is the one that the file has passed on the example."""

    def __init__(self, module: torch.nn.Module, examples: Examples, model: Model, trial: Trial) -> None:
        self.module, self.examples, self.model, self.trial = module, examples, model, trial
        self.entry = model.main

    def series(self, first_turn: int) -> Series:
        """`first_turn` seeds the values. The module is left as it was."""
        made: list[_Call] = []
        faults: list[Comparison] = []
        with restored(self._memory()) as start, self.trial.opened(self.model) as loaded:
            for choices in self._arguments(first_turn):
                if call := next(filter(None, (self._call(loaded, choice) for choice in choices)), None):
                    made.append(call)
                    if faults := self._faults(made, start):
                        break
        return Series([call.examples for call in made], faults)

    def described(self, examples: Examples) -> str:
        inputs = zip(self.entry.graph.inputs, inputs_of(self.entry, examples))
        return ", ".join(f"{value.name}: {describe(tensor)}" for value, tensor in inputs)

    def _memory(self) -> Memory:
        return remembered(self.module, self.model.state)

    def _arguments(self, first_turn: int) -> Iterator[Sequence[Examples]]:
        """For each call some arguments, of which the first valid ones are taken."""
        count = _CALLS_WITH_STATE if self.model.state else _CALLS
        for turn, sizes in enumerate([{}] * count + _other_sizes(self.entry, self.examples), first_turn):
            sized = resized(self.entry, self.examples, sizes) if sizes else self.examples
            yield varied(sized, turn), sized, without_indices(sized)
        yield unbounded(self.examples, first_turn), varied(self.examples, turn + 1)

    def _call(self, loaded: LoadedModel, examples: Examples) -> _Call | None:
        """None for arguments that are not valid, after which neither side has moved on."""
        before = self._memory()
        try:
            expected = call_module(self.module, self.entry, examples)
            if _not_finite(expected) <= _not_finite(self.trial.expected.calls[0]):
                return _Call(examples, expected, loaded.run(self.entry, inputs_of(self.entry, examples)))
        except StructureDiffers as difference:
            return _Call(examples, {}, [], str(difference))
        except TicoError:
            pass
        before.restore()
        return None

    def _misses(self, expected: Results, outputs: Sequence[Tensor], noise: dict[str, float]) -> list[Comparison]:
        comparisons = replace(self.trial, expected=Expected([], [expected], noise)).judge([outputs])
        return [comparison for comparison in comparisons if not comparison.passed]

    def _faults(self, calls: Sequence[_Call], start: Memory) -> list[Comparison]:
        """The last call's, without those of outputs that are so sensitive that PyTorch differs from itself."""
        last, noise = calls[-1], dict(self.trial.expected.noise)
        if last.structure:
            return [Comparison("the result", "", last.structure)]
        if not self._misses(last.expected, last.outputs, noise):
            return []
        if not self.model.state:
            noise |= rounding_noise(self.module, self.model, last.examples, last.expected)
        moved = self._moved_by_a_nudge(calls, start)
        noise |= {miss.name: max(noise.get(miss.name, 0), miss.max_abs_error) for miss in moved}
        unsteady = {miss.name for miss in moved if not last.expected[miss.name].is_floating_point()}
        return [miss for miss in self._misses(last.expected, last.outputs, noise) if miss.name not in unsteady]

    def _moved_by_a_nudge(self, calls: Sequence[_Call], start: Memory) -> list[Comparison]:
        """The outputs of the last call in which PyTorch misses its own result if the inputs' last bits change."""

        def last_result(arguments: Iterator[Examples]) -> Results:
            with restored(self._memory()):
                start.restore()
                return [call_module(self.module, self.entry, examples) for examples in arguments][-1]

        try:
            plain = last_result(call.examples for call in calls)
            nudged = last_result(_nudged(call.examples) for call in calls)
        except (TicoError, StructureDiffers):
            return []
        return self._misses(plain, [nudged[name] for name in self.entry.output_names], {})
