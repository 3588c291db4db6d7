"""`tt-export repro`."""

import importlib.util
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tico.devices.backend import Options
from tico.devices.registry import DEVICES
from tico.devices.ttnn.chips.card import card_arch, card_present, card_variables, is_simulated, open_card
from tico.devices.ttnn.chips.chip import ttnn_directory
from tico.devices.ttnn.chips.mock import mock_environment, open_mock
from tico.devices.ttnn.chips.simulator import open_simulator
from tico.devices.ttnn.chips.simulator.installation import simulator_environment
from tico.devices.ttnn.device import Device
from tico.errors import InputError
from tico.jobs.run import blank_inputs
from tico.loading.tensor_files import input_files, read_inputs
from tico.lowering import lower
from tico.program.steps import Program
from tico.runtime.choice import check_device_id, checked_options
from tico.runtime.circle_model import open_model
from tico.runtime.inputs import graph_for, sizes_of
from tico.standalone.cases import Problem
from tico.standalone.fallbacks import fallback_problem
from tico.standalone.reproducer import reproducer_text, run_reproducer, saved_data
from tico.standalone.scan import scan
from tico.standalone.source import one_line, prepare_folder
from tico.standalone.ticket import ticket_text
from tico.support.files import refuse_overwriting, together, writing
from tico.support.terminal import doing

_LOOKED_FOR = {
    "emulator": "host fallbacks only, since no real ttnn ran",
    "mock": "host fallbacks and refused calls on the mock, which gives no numbers",
    "simulator": "host fallbacks, refused calls, aborts and wrong results on the simulator",
    "ttnn": "host fallbacks, refused calls and wrong results on ttnn",
}


def repro_file(
    path: str, folder: str, inputs: Sequence[str], device: str, with_weights: bool, force: bool, **given: Any
) -> list[str]:
    """Write a ticket and a test for each distinct problem. Returns a line about each."""
    if device == "auto":
        device = "ttnn" if card_present() else "mock" if importlib.util.find_spec("ttnn") else "emulator"
    if device != "emulator":
        ttnn_directory(device)
    options = checked_options(open_model(path), **given)
    check_device_id(device, options)
    if DEVICES[device].runs_kernels and open_model(path).main.graph.inputs and not inputs:
        raise InputError(f"Zeros would hide wrong results, so --device {device} needs inputs. Give them with -i.")
    if DEVICES[device].is_card:
        options = replace(options, arch=options.arch or card_arch(options))
    program, _ = _lowered(path, inputs, options)
    found = [fallback_problem(step, options.precision, with_weights) for step in program.host_steps]
    if device != "emulator":
        doing(f"Making each call on {device}")
        found += scan(partial(_setup, path, inputs, options, device), with_weights, options.timeout)
    lines = write_problems(distinct(found), Path(folder), device, options, force, [path, *input_files(inputs)])
    count = f"{len(lines) or 'no'} problem{'s' * (len(lines) > 1)}"
    return [f"Looked for {_LOOKED_FOR[device]}. Found {count}.", *lines]


def distinct(problems: Iterable[Problem]) -> list[Problem]:
    """The first of each kind, with the uses of all."""
    first: dict[tuple[str, ...], Problem] = {}
    for problem in problems:
        if first.setdefault(problem.key, problem) is not problem:
            first[problem.key].uses += problem.uses
    return list(first.values())


def write_problems(
    problems: Sequence[Problem], folder: Path, device: str, options: Options, force: bool, sources: Sequence[str] = ()
) -> list[str]:
    if not problems:
        return []
    names = (f"{number:02}_{p.operator.rpartition('.')[2]}_{p.category}" for number, p in enumerate(problems, 1))
    stems = [re.sub(r"\W", "_", name.lower()) for name in names]
    files = [name for stem in stems for name in (f"{stem}.md", f"test_{stem}.py", f"{stem}.pt")]
    for name in files:
        refuse_overwriting(folder / name, sources)
    prepare_folder(folder, files, force)
    place = "the simulator" if device == "simulator" or (device == "ttnn" and is_simulated()) else device
    with tempfile.TemporaryDirectory() as scratch:
        environment = _environment(device, options, Path(scratch))
        return [_write_problem(*named, folder, place, options, environment) for named in zip(problems, stems)]


def _write_problem(
    problem: Problem, stem: str, folder: Path, device: str, options: Options, environment: Mapping[str, str] | None
) -> str:
    doing(f"Trying the reproducer {stem}")
    with together():
        _write(test := folder / f"test_{stem}.py", reproducer_text(problem, stem))
        if data := saved_data(problem.case):
            with writing(folder / f"{stem}.pt") as file:
                torch.save(data, file)
    if not data:
        (folder / f"{stem}.pt").unlink(missing_ok=True)  # an earlier one may hold weights
    outcome = None if environment is None else run_reproducer(test, environment, options.timeout)
    _write(folder / f"{stem}.md", ticket_text(problem, stem, device, options.target.arch, outcome))
    verdict = "was not run" if outcome is None else f"{'fails' if outcome.fails else 'does not fail'} on {device}"
    reason = one_line(problem.reason.partition("\n")[0])
    return f"  {folder / stem}.md: {problem.kind}: {reason} (its test {verdict})"


def _write(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode())


def _environment(device: str, options: Options, scratch: Path) -> Mapping[str, str] | None:
    """The variables with which a reproducer opens that device."""
    if device == "emulator":
        return None
    if device == "simulator":
        return simulator_environment(options, scratch)
    return mock_environment(options.arch) if device == "mock" else {**os.environ, **card_variables(options.device_id)}


def _lowered(path: str, inputs: Sequence[str], options: Options) -> tuple[Program, list[Tensor]]:
    model = open_model(path)
    tensors = read_inputs(model.main, inputs) if inputs else blank_inputs(model.main)
    return lower(graph_for(model.main, sizes_of(model.main, tensors)), options, model.state), tensors


def _setup(path: str, inputs: Sequence[str], options: Options, device: str) -> tuple[Program, list[Tensor], Device]:
    program, tensors = _lowered(path, inputs, options)
    # A chip other than the one lowered for is refused here.
    openers = {"mock": lambda options: open_mock(options.arch), "simulator": open_simulator, "ttnn": open_card}
    return program, tensors, openers[device](options)
