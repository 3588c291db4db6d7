"""Finding the stage that is to blame, by exporting and lowering again a step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from tico.comparison.compare import Tolerance, compare
from tico.comparison.trial import Trial, written
from tico.devices.registry import DEVICES
from tico.devices.ttnn.emulator.formats import float32_everywhere
from tico.export.capture.decompose import decomposed, decomposition_table
from tico.export.capture.sources import operator_name, source_of
from tico.export.importer import import_program
from tico.export.snapshots import Snapshots
from tico.ir import Data, Model, Node, Rewrite, Source
from tico.ir.model import DEFAULT_ENTRY
from tico.ir.rewrite import gate
from tico.passes import PassBase, registry
from tico.passes.core.editing import is_functional
from tico.passes.core.manager import run_passes
from tico.rewrites import simplify
from tico.support.terminal import doing
from tico.verification.layers import compare_layers, first_wrong
from tico.verification.reference import Tensors, run_program
from tico.verification.report import Divergence, Layer

_NEEDED = ("decompose", "fold_lazily")
"""Rewrites without which a Graph cannot be written or lowered."""


def located(layer: Layer | None) -> Divergence:
    return Divergence(layer.operator, layer.source, layer.calls) if layer else Divergence("", Source())


def _blamed(place: Divergence, stage: str, culprit: str, explanation: str) -> Divergence:
    return replace(place, stage=stage, culprit=culprit, explanation=explanation)


def _at(node: fx.Node) -> Divergence:
    return Divergence(operator_name(node.target), source_of(node))


def _wrong_rewrite(works: Callable[[], bool]) -> tuple[Rewrite, Node] | None:
    """Bisect over the replacements that `works` sets off, for the first that makes it fail. It fails with all."""

    def attempt(limit: float) -> tuple[bool, list[tuple[Rewrite, Node]]]:
        made: list[tuple[Rewrite, Node]] = []

        def allows(rule: Rewrite, node: Node) -> bool:
            if rule.name not in _NEEDED:
                if len(made) >= limit:
                    return False
                made.append((rule, node))
            return True

        token = gate.set(allows)
        try:
            return works(), made
        finally:
            gate.reset(token)

    if not attempt(0)[0]:
        return None
    made = attempt(float("inf"))[1]
    good, bad = 0, len(made)
    while bad - good > 1:
        middle = (good + bad) // 2
        doing(f"Trying the first {middle} of {len(made)} replacements")
        good, bad = (middle, bad) if attempt(middle)[0] else (good, middle)
    return made[bad - 1] if made else None


def blame_device(trial: Trial, model: Model, place: Divergence) -> Divergence:
    """For a file that is right on cpu and wrong on a ttnn device. Every further run is on the emulator."""
    emulated = trial.on(device="emulator")
    if DEVICES[trial.options["device"]].runs_kernels and emulated.passes(model):
        why = "the file is right on cpu and on the emulator, so ttnn computes this call otherwise than expected"
        return _blamed(place, "device", "", why)
    if found := _wrong_rewrite(lambda: emulated.passes(model)):
        rule, node = found
        why = f"the rewrite {rule.name}, or the lowering of what it makes: it is right until that meets {node!r}"
        return _blamed(place, "rewrite", rule.name, why)
    with float32_everywhere():  # fp32 may take other rules, so the failing Program itself is tried too
        has_right_calls = replace(emulated, is_ideal=True).passes(model)
    if has_right_calls and trial.unrounded().passes(model):
        why = "rounding, most likely: the file is right on cpu, and on the emulator with precision fp32"
        return _blamed(place, "precision", place.source.module, why)
    why = f"the lowering of {place.operator or 'the model'}, or the device's formats: the file is right on cpu"
    return _blamed(place, "lowering", place.operator, why)


def _stored(model: Model) -> dict[str, Data]:
    return {value.name: value.data for value in model.main.graph.constants() if value.name and value.data} | model.state


def _changed_weights(file: Model, fresh: Model) -> list[str]:
    known = _stored(fresh)
    return [
        name
        for name, data in _stored(file).items()
        if name in known and not compare(name, data.tensor(), known[name].tensor(), Tolerance(0, 0)).passed
    ]


@dataclass
class Export:
    """The stages of a new export of the module, each held to the same trial on cpu."""

    file: Model
    captured: ExportedProgram
    passes: Sequence[PassBase] | None
    trial: Trial

    @cached_property
    def program(self) -> ExportedProgram:
        """A file from an ExportedProgram was traced twice, which renames nodes. This follows the file's names."""
        origins = {x.origin.node for node in self.file.main.graph.nodes for x in node.outputs if x.origin}

        def missing(program: ExportedProgram) -> int:
            return len(origins - {node.name for node in program.graph.nodes})

        program = decomposed(self.captured, just_captured=True)
        if missing(program):
            return min(program, decomposed(self.captured, just_captured=False), key=missing)
        return program

    @cached_property
    def reference(self) -> tuple[bool, list[Tensors]]:
        """Whether the program gives the module's results before any pass, and its tensors in each call."""
        return self._run()

    def _run(self) -> tuple[bool, list[Tensors]]:
        runs = run_program(self.program, self.trial.expected.inputs, len(self.trial.expected.calls))
        return self.trial.accepts(outputs for outputs, _ in runs), [tensors for _, tensors in runs]

    def _differs(self, actual: object, expected: object) -> bool:
        both = isinstance(actual, Tensor) and isinstance(expected, Tensor)
        return both and not compare("", actual, expected, self.trial.tolerance).passed  # type: ignore[arg-type]

    def _blame_capture(self) -> Divergence:
        if self.program is not self.captured and is_functional(self.captured):
            table, tensors = decomposition_table(), run_program(self.captured, self.trial.expected.inputs)[0][1]
            for node in self.captured.graph.nodes:
                if node.target in table and all(x.name in tensors for x in (node, *node.all_input_nodes)):
                    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: tensors[x.name].clone())
                    with torch.no_grad():
                        result = table[node.target](*args, **kwargs)
                    if self._differs(result, tensors[node.name]):
                        name = operator_name(node.target)
                        return _blamed(_at(node), "decomposition", name, f"the decomposition of {name}")
        why = (
            "the capture: the program from torch.export does not give the module's results. "
            "Look for Python state that forward() changes, and for code that runs only outside an export"
        )
        return _blamed(located(None), "capture", "", why)

    def _first_changed(self, after: Sequence[Tensors], before: Sequence[Tensors]) -> Divergence | None:
        for actual, expected in zip(after, before):
            for node in self.program.graph.nodes:
                if node.op == "call_function" and self._differs(actual.get(node.name), expected.get(node.name)):
                    # A call that the pass made has no counterpart, so its error shows in the next that has one.
                    made = (x for x in node.all_input_nodes if x.name not in expected and "stack_trace" in x.meta)
                    return _at(next(made, node))
        return None

    def _blame_passes(self, place: Divergence) -> Divergence | None:
        """Runs the passes on the program, one more each time."""
        expected = self.reference[1]
        passes = [kind() for kind in registry.values()] if self.passes is None else list(self.passes)
        for count, newest in enumerate(passes, 1):
            doing(f"Checking the pass {newest.name}")
            run_passes(self.program, passes[:count])
            is_right, tensors = self._run()
            if is_right:
                continue
            place = self._first_changed(tensors, expected) or place
            return _blamed(place, "pass", newest.name, f"the pass {newest.name}: the program is right before it")
        return None

    def _first_wrong(self, model: Model) -> Divergence:
        with self.trial.opened(model) as loaded:
            layers = compare_layers(loaded, self.trial.expected.inputs, self.reference[1], self.trial.tolerance)
        return located(first_wrong(layers))

    def blame(self, place: Divergence) -> Divergence:
        """The file is wrong on cpu, first at `place`. The program is used up."""
        if not self.reference[0]:
            return self._blame_capture()
        if found := self._blame_passes(place):
            return found
        entry, state = import_program(self.program, Snapshots())
        plain = Model({DEFAULT_ENTRY: entry}, state)

        def simplified() -> Model:
            graph = entry.graph.copy()
            simplify(graph)
            return Model({DEFAULT_ENTRY: replace(entry, graph=graph)}, state)

        doing("Checking the converters and the rewrites")
        fresh = simplified()
        if not self.trial.passes(fresh):
            if culprit := _wrong_rewrite(lambda: self.trial.passes(simplified())):
                rule, node = culprit
                why = f"the rewrite {rule.name}: the graph is right until that meets this operator"
                return _blamed(Divergence(node.op.name, node.source), "rewrite", rule.name, why)
            place = self._first_wrong(plain)
            why = f"the converter of {place.source.op}, or the cpu kernel of {place.operator}"
            return _blamed(place, "converter", place.source.op, why) if place.operator else place
        if not self.trial.passes(written(fresh, fold=False)):
            why = "the writer: the graph is right until it is decomposed into Circle's builtins and stored"
            return _blamed(place, "writer", place.source.op, why)
        if changed := _changed_weights(self.file, written(fresh, fold=False)):
            others = f" and {len(changed) - 1} more" * (len(changed) > 1)
            why = f"the weights: the file's {changed[0]}{others} differ from the module's. Export again"
            return _blamed(place, "weight", changed[0], why)
        why = "the file: a new export of this module is right, so the file comes from other code or weights"
        return _blamed(place, "file", "", why)
