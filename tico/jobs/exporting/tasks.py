"""`tt-export MODEL --task NAME`: making a task's file, and holding it to transformers on whole inputs."""

import os
import sys
import warnings
from collections.abc import Collection
from contextlib import redirect_stdout, suppress
from typing import Any

from tico.circle import write_model
from tico.comparison.compare import TOLERANCES, Tolerance, compare, given_bounds
from tico.comparison.trial import tolerance_name
from tico.devices.registry import DEVICES
from tico.errors import InputError
from tico.jobs.exporting.export import Mismatch, save
from tico.loading.subject import parse_weights_dtype
from tico.runtime.choice import choose_device, require_numbers
from tico.runtime.circle_model import CircleModel, is_tflite, open_model
from tico.runtime.loaded import LoadedModel
from tico.runtime.session import Session
from tico.support.files import PathLike, staged
from tico.support.terminal import doing
from tico.tasks.one_pass import OnePassRecipe
from tico.tasks.pretrained import Pretrained
from tico.tasks.registry import TASKS, task_class, task_class_of
from tico.tasks.task import Recipe
from tico.verification.report import Report


def _is_pretrained(name: str) -> bool:
    return name.startswith("hf:") or os.path.isdir(name)


def load_recipe(task: str, name: str, weights: str | None, dtype: str | None) -> Recipe:
    if not _is_pretrained(name):
        raise InputError(f"--task {task} takes hf:ORG/NAME or a Hugging Face folder, which say how to read the inputs.")
    recipe = task_class(task).recipe
    assert recipe is not None
    return recipe(Pretrained(name.removeprefix("hf:"), weights, parse_weights_dtype(dtype)))


def exported_for_task(recipe: Recipe, disable: Collection[str] = (), trace_passes: bool = False) -> CircleModel:
    doing("Exporting")
    with redirect_stdout(sys.stderr):
        return recipe.convert(disable, trace_passes)


def check_task(recipe: Recipe, path: PathLike, tolerance: Tolerance, device: str = "cpu", **options: Any) -> Report:
    """Give the same texts or images to the file and to transformers. On cpu the file's builtins run."""
    require_numbers(device := choose_device(device), "compare")
    model = open_model(path, fold=not DEVICES[device].is_reference)
    doing(f"Comparing whole inputs with transformers, on {device}")
    with LoadedModel(model, device, **options) as loaded:
        usual = TOLERANCES[tolerance_name(model, loaded.precisions)]
        tolerance = Tolerance(**given_bounds(usual) | given_bounds(tolerance))
        outputs = [compare(*result, tolerance) for result in recipe.results(task_class_of(model)(Session(loaded)))]
        return Report(device, outputs, "", " and ".join(loaded.precisions), tolerance)


def save_for_task(
    model: CircleModel, recipe: Recipe, output: str, verify: bool, golden: str | None, tolerance: Tolerance
) -> Report | None:
    """Write the file, and with `verify` compare it with transformers. On a Mismatch, any earlier file stays."""

    def check(draft: PathLike) -> Report:
        return check_task(recipe, draft, tolerance)

    if isinstance(recipe, OnePassRecipe):
        return save(model, recipe.subject, output, verify, golden, tolerance, check)
    with staged(output) as draft:
        doing(f"Writing {output}")
        with open(draft, "wb") as file:
            write_model(open_model(model), file, tflite=is_tflite(output))
        if (report := check(draft) if verify else None) is not None and not report.passed:
            raise Mismatch(report)
    return report


def task_advice(name: str) -> str:
    """After a plain export, a line about the task that fits the model, if one does."""
    pretrained = Pretrained(name.removeprefix("hf:"))
    # The export is done, and must not fail or warn over a hint. An adapter would have to be loaded again.
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if _is_pretrained(name) and not pretrained.base:
            for task in map(task_class, TASKS):
                if task.fits(pretrained):
                    return f"This file takes and gives arrays. With --task {task.name}, it {task.purpose}."
    return ""
