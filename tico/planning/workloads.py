"""What a plan is made for: generation under an Engine, or one forward pass."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tico.devices.backend import Options
from tico.errors import InputError
from tico.export.convert import convert, convert_from_exported_program
from tico.export.snapshots import borrowing
from tico.generation.engine.opening import open_runner
from tico.generation.engine.runner import runner_for
from tico.generation.entries import with_pages
from tico.generation.export import require_causal, traced
from tico.generation.settings import GRAIN, PAGE_SIZE
from tico.ir import Entry, Model, ops
from tico.ir.digits import float32_state
from tico.loading.subject import Subject
from tico.lowering.mesh import lower_for_mesh
from tico.lowering.mesh.tensor_parallel import NothingToSplit
from tico.lowering.select.formats import WEIGHT_FORMATS
from tico.planning.footprint import Footprint, times_of
from tico.planning.repeats import step_of, without_repeats
from tico.planning.weightless import Weightless
from tico.program.specs import ROW_MAJOR, Spec, round_up
from tico.program.target import Target
from tico.runtime.circle_model import open_model
from tico.runtime.loaded import LoadedModel
from tico.support.terminal import doing

_USUAL_TOKENS = 1024
_PRODUCTS = (ops.FULLY_CONNECTED, ops.EXPERTS_IN, ops.EXPERTS_OUT)


@dataclass(frozen=True)
class Choice:
    """All that a user can change."""

    card: Target
    precision: str
    sequences: int = 1
    tokens: int = 1
    """Of each sequence."""
    spare_tokens: int = 0
    """What the cache holds beyond those."""

    @property
    def cache_tokens(self) -> int:
        return self.sequences * round_up(self.tokens, GRAIN) + self.spare_tokens


class Workload(ABC):
    task: str
    _model: Model
    repeats: Mapping[str, int] = {}

    def __init__(self) -> None:
        self._footprints: dict[Choice, Footprint] = {}
        self._has_pairs = True

    def options(self, choice: Choice) -> dict[str, Any]:
        """Those of `tico.load`. A model with no layers to split has its batch split."""
        card = choice.card
        parallel = "tensor" if card.chips > 1 and self._has_pairs else "data"
        return {"precision": choice.precision, "arch": card.arch, "mesh": card.mesh, "parallel": parallel}

    def fits(self, choice: Choice) -> bool:
        """Nothing is lowered where the matrices alone are too large."""
        nodes = (node for node in self._model.main.graph.nodes if node.op in _PRODUCTS)
        counts = {x.data: times_of(node.source, self.repeats) for node in nodes for x in node.inputs if x.data}
        numbers = sum(math.prod(data.shape) * count for data, count in counts.items())
        least = Spec((numbers,), WEIGHT_FORMATS[choice.precision], ROW_MAJOR).nbytes
        return least <= choice.card.chips * choice.card.dram_bytes and self.footprint(choice).spare >= 0

    def footprint(self, choice: Choice) -> Footprint:
        if choice not in self._footprints:
            doing(f"Lowering for {choice.card.board} in {choice.precision}")
            model, entries = self._entries(choice)
            settings = Options(**self.options(choice), float32_state=float32_state(model))
            try:
                lowered = {name: lower_for_mesh(x.graph.copy(), settings, model.state) for name, x in entries.items()}
            except NothingToSplit:
                if model.state:
                    raise
                self._has_pairs = False
                return self.footprint(choice)
            programs = {name: one.program for name, one in lowered.items()}
            self._footprints[choice] = Footprint(programs, choice.card, self.repeats)
        return self._footprints[choice]

    @abstractmethod
    def _entries(self, choice: Choice) -> tuple[Model, Mapping[str, Entry]]:
        """All that would run."""

    @abstractmethod
    def rates(self, choice: Choice) -> dict[str, float]: ...

    @abstractmethod
    def on_the_mock(self, choice: Choice) -> AbstractContextManager[tuple[LoadedModel, Mapping[str, Entry]]]:
        """A context in which the whole model has run there. It gives the session, and the entries that ran."""


class Forward(Workload):
    task = "forward"

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        if subject.program is not None:
            converted = convert_from_exported_program(subject.program)
        elif subject.args or subject.kwargs:
            with borrowing():
                converted = convert(subject.module, subject.args, subject.kwargs)
        else:
            raise InputError(
                f"{type(subject.module).__name__} has no example inputs. Add get_example_inputs() to it, "
                "or pass --input NAME=1x3x224x224:float32 for each parameter of forward()."
            )
        self._model = open_model(converted)
        if any(not isinstance(size, int) for x in self._model.main.graph.inputs for size in x.shape):
            raise InputError("A plan is for fixed shapes, and this program has dynamic ones. Plan for its source.")

    def _entries(self, choice: Choice) -> tuple[Model, Mapping[str, Entry]]:
        return self._model, {self.task: self._model.main}

    def rates(self, choice: Choice) -> dict[str, float]:
        return {"seconds": self.footprint(choice).seconds(self.task)}

    @contextmanager
    def on_the_mock(self, choice: Choice) -> Iterator[tuple[LoadedModel, Mapping[str, Entry]]]:
        with LoadedModel(self._model, "mock", **self.options(choice)) as loaded:
            for _ in range(2):  # a convolution prepares its weights in the first
                run_on_zeros(loaded, self._model.main)
            yield loaded, self._model.entries


class Generating(Workload):
    task = "generate"

    def __init__(self, module: Any, mode: Weightless) -> None:
        super().__init__()
        require_causal(module)
        self._module, self._mode = module, mode
        with without_repeats(module, mode) as repeats:
            self._model = self._traced()
        self.repeats = {f"model.{path}": count for path, count in repeats.items()}

    def _traced(self) -> Model:
        step = step_of(self._module, self._mode)
        self.longest = step.longest
        with borrowing():
            return traced(step, GRAIN)

    def checked_tokens(self, asked: int | None) -> int:
        if asked and self.longest and asked > self.longest:
            raise InputError(f"The model takes {self.longest:,} tokens at most. Give --tokens {self.longest} or less.")
        return asked or min(_USUAL_TOKENS, self.longest or _USUAL_TOKENS)

    def _longest(self, choice: Choice) -> int:
        """An Engine lets one sequence have all of its cache."""
        return min(choice.cache_tokens, self.longest or choice.cache_tokens)

    def _entries(self, choice: Choice) -> tuple[Model, Mapping[str, Entry]]:
        model = with_pages(self._model, 1 + choice.cache_tokens // PAGE_SIZE, PAGE_SIZE)
        with LoadedModel(model, "emulator") as loaded:  # it prepares nothing, as `step` has dynamic sizes
            return model, runner_for(loaded, self._longest(choice), choice.sequences).entries()

    def rates(self, choice: Choice) -> dict[str, float]:
        """With every sequence at its full length."""
        footprint = self.footprint(choice)

        def sizes(kind: str) -> list[int]:
            return sorted(int(name.split()[1]) for name in footprint.programs if name.startswith(kind))

        def seconds(kind: str, size: int) -> float:
            return footprint.seconds(f"{kind} {size}", context=choice.tokens)

        rows = min(choice.sequences, sizes("decode")[-1])
        step = seconds("decode", sizes("decode")[-1])
        chunk = max(size for size in sizes("prefill") if size <= max(choice.tokens, sizes("prefill")[0]))
        return {
            "decode_seconds": step,
            "tokens_per_second": rows / step,
            "tokens_per_second_each": rows / step / choice.sequences,
            "prefill_tokens_per_second": chunk / seconds("prefill", chunk),
        }

    @contextmanager
    def on_the_mock(self, choice: Choice) -> Iterator[tuple[LoadedModel, Mapping[str, Entry]]]:
        doing("Tracing all layers")
        model = self._traced() if self.repeats else self._model
        sizes = choice.sequences, choice.cache_tokens, self._longest(choice)
        runner = open_runner(model, "mock", *sizes, **self.options(choice))
        with runner.loaded as loaded:
            yield loaded, runner.entries()


def run_on_zeros(loaded: LoadedModel, entry: Entry) -> None:
    loaded.run(entry, [torch.zeros(x.static_shape, dtype=x.dtype.to_torch()) for x in entry.graph.inputs])
