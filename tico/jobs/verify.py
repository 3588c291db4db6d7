"""`tt-export verify`, and the pages of `verify` and `check`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tico.comparison.compare import Tolerance
from tico.comparison.expected import Expected
from tico.devices.ttnn.execution.runner import ProgramRunner
from tico.errors import InputError, TicoError
from tico.generation.settings import SEQ2SEQ
from tico.generation.settings import TOPIC as GENERATION
from tico.ir import Model
from tico.jobs.exporting.export import runnable
from tico.jobs.exporting.generation import check_generation
from tico.jobs.exporting.tasks import load_recipe
from tico.jobs.page import render
from tico.jobs.run import blank_inputs, blank_sizes, check_file, run_on_blanks
from tico.loading.subject import Subject, load_subject
from tico.lowering import lower
from tico.program.steps import Program, Step
from tico.program.target import target_of
from tico.runtime.choice import checked_options
from tico.runtime.circle_model import open_model
from tico.runtime.inputs import graph_for, sizes_of
from tico.runtime.loaded import LoadedModel
from tico.support.files import require_writable, writing
from tico.support.terminal import doing
from tico.tasks.registry import TOPIC as TASK
from tico.tasks.registry import task_class_of
from tico.verification.golden import Verification
from tico.verification.report import Report


def _save_page(path: str, page: str) -> None:
    with writing(path) as file:
        file.write(page.encode(errors="replace"))


def _program(model: Model, expected: Expected | None, options: Mapping[str, Any]) -> Program:
    sizes = sizes_of(model.main, expected.inputs) if expected else blank_sizes(model.main)
    chosen = checked_options(model, options["precision"], arch=options["arch"])
    return lower(graph_for(model.main, sizes), chosen, model.state)


def subject_for(path: str, name: str, inputs: Sequence[str], weights: str | None, dtype: str | None) -> Subject:
    """The model that a file is compared with."""
    settings = open_model(path).settings
    if TASK in settings:
        if inputs:
            raise InputError("A file with a task makes its own inputs. Leave out --input.")
        return load_recipe(task_class_of(open_model(path)).name, name, weights, dtype).subject
    is_for_generation = GENERATION in settings
    return runnable(load_subject(name, inputs, weights, dtype, is_for_generation=is_for_generation))


def verify_file(
    path: str, against: Subject | str, tolerance: Tolerance, layers: bool, html: str | None, **options: Any
) -> Report:
    """`against` is a model, or the path of a golden file."""
    if open_model(path).settings.keys() & {GENERATION, SEQ2SEQ}:
        if isinstance(against, str) or html is not None:
            raise InputError("A file for generation is verified --against its model, without --html.")
        return check_generation(against.module, path, tolerance, layers, **options)
    verification = Verification(path, options, tolerance, layers or html is not None)
    if isinstance(against, str):
        report = verification.against_golden(against)
    else:
        # A file of an earlier release has no optional inputs.
        lacking = against.defaults.keys() - {parameter.name for parameter in verification.model.main.parameters}
        kwargs = {name: item for name, item in against.kwargs.items() if name not in lacking}
        report = verification.beyond_the_example(against.module, (against.args, kwargs))
        if lacking:
            report.notes.append(f"The model also takes {', '.join(sorted(lacking))}. To pass that, export it again.")
    if html is not None:
        doing("Writing the page")
        try:
            program = _program(open_model(path), verification.expected, options)
        except TicoError as error:
            program = None
            report.notes.append(f"The model cannot be lowered to ttnn calls. {error}")
        _save_page(
            html, render(os.path.basename(path), report.verdict, report, target_of(options.get("arch")), program)
        )
    return report


def _launches(loaded: LoadedModel) -> tuple[Program, Counter[Step]]:
    """Of a session on the mock that has run once."""
    runner = loaded.latest_runner()
    assert isinstance(runner, ProgramRunner)
    executor, counts = runner.open_executor(), Counter[Step]()
    total = executor.device.launch_count() or 0

    def hook(step: Step, _: object) -> None:
        nonlocal total
        before, total = total, executor.device.launch_count() or 0
        counts[step] = total - before

    run_on_blanks(loaded.model.main, lambda inputs: runner.run(inputs, hook))
    return executor.program, counts


def _estimate(path: str, options: Mapping[str, Any]) -> Report:
    """The mock gives no numbers and the file has no examples, so this holds the emulator to cpu on made-up inputs."""
    model, generator = open_model(path), torch.Generator().manual_seed(0)
    inputs = [x.normal_(generator=generator) if x.is_floating_point() else x.fill_(1) for x in blank_inputs(model.main)]
    try:
        with LoadedModel(model, "cpu") as loaded:
            results = dict(zip(model.main.output_names, loaded.run(model.main, inputs)))
        verification = Verification(
            path, {**options, "device": "emulator", "mesh": None, "parallel": "data"}, layers=True
        )
        estimate = verification.against(Expected(inputs, [results]), blame=False)
    except TicoError as error:
        return Report("emulator", [], notes=[f"The model does not run on made-up inputs. {error}"])
    note = (
        "The errors are the emulator's against the file's own run on cpu, with random floats and integers of 1 as "
        "inputs. `tt-export verify --html` compares with PyTorch on real inputs."
    )
    return Report("emulator", [], layers=estimate.layers, notes=[note])


def check_with_page(path: str, html: str, **options: Any) -> dict[str, Any]:
    require_writable(html)
    counted: list[Any] = []
    figures = check_file(path, lambda loaded: counted.extend(_launches(loaded)), **options)
    doing("Estimating the error on the emulator")
    verdict = f"The real ttnn accepted every call, on its mock {figures['arch']}"
    _save_page(
        html, render(os.path.basename(path), verdict, _estimate(path, options), target_of(figures["arch"]), *counted)
    )
    return figures
