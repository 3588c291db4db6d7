"""`tico.verify`: hold a file to its module's results, or to a golden file, and say where it goes wrong."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tico.comparison.compare import Tolerance
from tico.comparison.expected import Expected, StructureDiffers, load_golden, rounding_noise, run_module
from tico.comparison.trial import Trial, tolerance_name, written
from tico.devices.registry import DEVICES
from tico.errors import InputError
from tico.ir import Model
from tico.passes import PassBase
from tico.program.precision import DEFAULT, Precision
from tico.runtime.choice import choose_device, require_numbers
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.loaded import LoadedModel
from tico.support.arguments import Examples, as_call
from tico.support.files import PathLike
from tico.support.terminal import doing
from tico.support.turns import one_at_a_time
from tico.verification.blame import Export, blame_device, located
from tico.verification.further import Further
from tico.verification.kernels import CallCheck, add_kernels, checking_calls
from tico.verification.layers import compare_layers, first_wrong, walk_graph
from tico.verification.reference import Tensors, recapture, record
from tico.verification.report import Report

_NEEDS_SOURCE = "The file is wrong on cpu too. To see where, give the model's source: --against model.py."
_NO_LAYERS_ON_A_MESH = "On a mesh no chip holds a whole intermediate value. Compare the layers on one chip."
_NO_LAYERS = "LiteRT does not show its layers. Verify on cpu: what only differs here is LiteRT's doing."


@dataclass
class Verification:
    """One file on one device. Without a module, the file's own run on cpu stands in for PyTorch's layers."""

    source: PathLike | CircleModel
    options: Mapping[str, Any]
    """For `tico.load`."""
    tolerance: Tolerance | None = None
    layers: bool = False
    passes: Sequence[PassBase] | None = None
    """Those that made the file, where it is known that they were not just the registered ones."""

    def __post_init__(self) -> None:
        self.options = {**self.options, "device": choose_device(self.options["device"])}
        require_numbers(self.options["device"], "compare")
        if not isinstance(self.tolerance, Tolerance | None):
            raise InputError(f"tolerance is {self.tolerance!r}. Give a tico.Tolerance, as Tolerance(rel_l2=0.05).")
        self.model = self._read(fold=not DEVICES[self.options["device"]].is_reference)
        self.module: torch.nn.Module | None = None
        self.examples: Examples = ((), {})
        self.expected: Expected | None = None
        """What it was last compared with."""

    def _read(self, fold: bool) -> Model:
        if isinstance(self.source, CircleModel):
            return written(open_model(self.source), fold=fold)
        return open_model(self.source, fold=fold)

    def against_module(self, module: torch.nn.Module, examples: Examples, *, blame: bool = True) -> Report:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"Expected the torch.nn.Module first and the file second, got {type(module).__name__}.")
        self.module, self.examples = module, examples
        doing("Running PyTorch")
        try:
            return self.against(run_module(module, self.model, examples), blame=blame)
        except StructureDiffers as difference:
            return Report(self.options["device"], [], str(difference))

    def beyond_the_example(self, module: torch.nn.Module, examples: Examples) -> Report:
        """As `against_module`. On cpu, a file that matches is then tried on other inputs too."""
        report, first = self.against_module(module, examples), self.expected
        if not report.passed or not DEVICES[self.options["device"]].is_reference:
            return report
        assert first
        doing("Comparing on other inputs")
        further = Further(module, examples, self.model, self._trial(first, []))
        series = further.series(0)
        count, last = len(series.calls), further.described(series.calls[-1]) if series.calls else ""
        if not series.faults:
            sizes = len(set(map(further.described, series.calls)))
            report.coverage = f"Also compared on {count} more calls in a row{f', at {sizes} sizes' * (sizes > 1)}."
            return report
        # A value can fall on the other side of a step by chance. A fault shows on a second set of values too.
        if not further.series(2 * count + 2).faults:
            report.notes.append(
                f"On other inputs ({last}), {series.faults[0].name} differed once and then no more, as when a value "
                f"lies at the edge of a rounding or a comparison: {series.faults[0].failure}"
            )
            return report
        alone, self.expected = self.against_module(module, series.calls[-1]), first
        report = replace(report, outputs=series.faults) if alone.passed else alone
        report.notes.append(f"The example matches. This is call {count} of several with other inputs ({last}).")
        if alone.passed:
            report.notes.append("As a first call it matches, so the model keeps something that the file lacks.")
        return report

    def against_golden(self, path: PathLike) -> Report:
        try:
            return self.against(load_golden(path, self.model.main))
        except StructureDiffers as difference:
            return Report(self.options["device"], [], str(difference))

    def against(self, expected: Expected, *, blame: bool = True) -> Report:
        """Without `blame`, a failure is located but its cause is not sought."""
        self.expected = expected
        doing(f"Running the file on {self.options['device']}")
        with LoadedModel(self.model, **self.options) as loaded:
            precisions = loaded.precisions
            trial = self._trial(expected, precisions)
            outputs, checks = self._run(trial, loaded)
            strictly = replace(trial, expected=replace(expected, noise={})).judge(outputs)
            report = Report(loaded.device, strictly, "", " and ".join(precisions), trial.tolerance)
            if not report.passed and self._measure_noise():
                report.outputs = trial.judge(outputs)
                report.notes += [
                    f"{old.name} misses the bounds, but rounding alone moves PyTorch's own result about as far."
                    for old, new in zip(strictly, report.outputs)
                    if new.passed and not old.passed
                ]
            if self.layers or not report.passed:
                try:
                    self._diagnose(report, trial, loaded, checks, blame)
                except Exception as error:  # the verdict stands without it
                    report.notes.append(f"The diagnosis stopped early. {type(error).__name__}: {error}")
        return report

    def _trial(self, expected: Expected, precisions: Iterable[str]) -> Trial:
        grade = tolerance_name(self.model, precisions)
        return Trial(expected, self.model.main.output_names, grade, self.tolerance or Tolerance(), self.options)

    def _run(self, trial: Trial, loaded: LoadedModel) -> tuple[list[list[torch.Tensor]], list[CallCheck]]:
        """With a trace, the outputs are those of a replay."""
        if self.options.get("trace"):
            # The calls run, and are then captured. Other inputs show a replay that keeps the earlier results.
            others = [x.flip(-1) if x.is_floating_point() and x.ndim else x for x in trial.expected.inputs]
            for _ in range(2):
                loaded.run(self.model.main, others)
                loaded.reset()
        with checking_calls(loaded, self.layers and not self.options.get("trace")) as checks:
            return trial.run(loaded), checks

    def _measure_noise(self) -> bool:
        """It takes a run in float64, so it is only done where it may matter."""
        assert self.expected
        if self.module is not None and not self.expected.noise:
            self.expected.noise = rounding_noise(self.module, self.model, self.examples, self.expected.calls[0])
        return bool(self.expected.noise)

    def _diagnose(
        self, report: Report, trial: Trial, loaded: LoadedModel, checks: list[CallCheck], blame: bool
    ) -> None:
        if not loaded.capabilities.shows_layers:
            report.notes.append(_NO_LAYERS)
            return
        if not checks and loaded.capabilities.runs_kernels:
            loaded.reset()
            with checking_calls(loaded) as checks:
                trial.run(loaded)
        add_kernels(report, checks)
        if loaded.capabilities.runs_programs and loaded.options.chips > 1:
            report.notes.append(_NO_LAYERS_ON_A_MESH)
            return
        doing("Comparing the layers")
        inputs = trial.expected.inputs
        on_cpu = loaded.capabilities.is_reference
        file = self.model if on_cpu else self._read(fold=False)
        cpu = trial if on_cpu else replace(trial, grade=tolerance_name(file, []), options={"device": "cpu"})
        # A file that is slightly off on cpu is not to blame for what a device makes of it.
        file_is_right = report.passed or (not on_cpu and trial.on(device="cpu").passes(file))

        export = None
        if self.module is not None:
            export = Export(file, recapture(self.module, file.main, self.examples), self.passes, cpu)
            tensors = export.reference[1]
        elif file_is_right and not on_cpu:
            tensors = [self._cpu_tensors(inputs, call) for call in range(len(trial.expected.calls))]
            report.notes.append("Without the model's source, the layers are compared with the file's own run on cpu.")
        else:
            report.notes.append("Layers on cpu need the model's source: --against." if report else _NEEDS_SOURCE)
            return

        report.layers = compare_layers(loaded, inputs, tensors, trial.tolerance)
        if not report.layers:
            report.notes.append("No intermediate value of the file has a counterpart in PyTorch.")
        if report.passed or (report.divergence and file_is_right):
            return
        report.divergence = place = located(first_wrong(report.layers))
        doing("Looking for the cause")
        if blame and file_is_right:
            report.divergence = blame_device(trial, self.model, place)
        elif blame and export is not None:
            report.divergence = export.blame(place)

    def _cpu_tensors(self, inputs: list[torch.Tensor], call: int) -> Tensors:
        tensors: Tensors = {}
        walk_graph(
            self.model, inputs, call, lambda value: True, lambda value, tensor, _: record(value, tensor, tensors)
        )
        return tensors


@one_at_a_time
def verify(
    module: torch.nn.Module,
    model: PathLike | CircleModel,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    device: str = "cpu",
    *,
    precision: Precision = DEFAULT,
    arch: str | None = None,
    tolerance: Tolerance | None = None,
    layers: bool = False,
) -> Report:
    """Compare an exported model with its module. Neither the module's buffers nor the arguments are changed.

    On `cpu` the file runs as the builtins that other runtimes see, also on other values and at other sizes.
    A report that has not `passed` names the first operator to go wrong, and the cause, in `divergence`.

    Args:
        device, precision, arch: As in `tico.load`.
        tolerance: Bounds in place of those that follow the precision.
        layers: Compare the intermediate values even if the outputs match.
    """
    examples = as_call(args, kwargs)
    options = {"device": device, "precision": precision, "arch": arch}
    passes = open_model(model).passes if isinstance(model, CircleModel) else None
    return Verification(model, options, tolerance, layers, passes).beyond_the_example(module, examples)
