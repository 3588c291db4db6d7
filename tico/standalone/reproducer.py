"""A problem as a pytest that needs only ttnn and torch, and what happens when that runs."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tico.comparison.compare import given_bounds
from tico.devices.ttnn.chips.chip import L1_SMALL_BYTES
from tico.devices.ttnn.chips.simulator.channel import abort_in
from tico.devices.ttnn.device import reason_of
from tico.program.specs import DRAM, Memory, TtnnObject
from tico.standalone.cases import TOLERANCE, Case, Operand, Problem
from tico.standalone.source import block, call_lines, filled


class Outcome(NamedTuple):
    fails: bool
    message: str = ""


def saved_data(case: Case) -> dict[str, Any]:
    """What the reproducer reads from its data file. Empty if it needs none."""
    data: dict[str, Any] = {operand.name: operand.data for operand in case.operands if operand.data is not None}
    return data | ({"expected": case.expected} if case.expected else {})


def reproducer_text(problem: Problem, stem: str) -> str:
    return filled(
        "reproducer.py.txt",
        ticket=f"{stem}.md",
        data_file=f"{stem}.pt",
        test=f"test_{stem}",
        l1_small_size=L1_SMALL_BYTES,
        body=block(_body(problem), 2),
        **given_bounds(TOLERANCE),
    )


def _body(problem: Problem) -> Iterator[str]:
    case = problem.case
    for seed, operand in enumerate(case.operands):
        yield from _operand_lines(operand, seed)
    if not case.function:
        request = f"No ttnn call is known for {problem.operator} on these operands: {problem.reason}"
        yield "# A request: the call belongs here."
        yield from call_lines("raise NotImplementedError", (request,), {}, 2)
        return
    yield from call_lines(f"{'results = ' * bool(case.expected)}{case.function}", case.args, case.kwargs, 2)
    if case.expected:
        yield "check(results)"


def _operand_lines(operand: Operand, seed: int) -> Iterator[str]:
    spec, name = operand.spec, operand.name
    data = TtnnObject("saved")(name)
    if operand.data is None:
        whole = {} if spec.dtype.is_float else {"whole": True}
        data = TtnnObject("numbers")(spec.shape, low=operand.low, high=operand.high, seed=seed, **whole)
    memory = None if spec.memory is Memory.HOST else spec.memory if spec.memory.is_interleaved else DRAM
    yield from call_lines(f"{name} = upload", (TtnnObject("device"), data, spec.dtype, spec.layout, memory), {}, 2)
    if spec.fill:  # an upload pads with zeros
        yield from call_lines(f"{name} = ttnn.fill_implicit_tile_padding", (TtnnObject(name), spec.fill), {}, 2)
    if operand.sharding:
        config = TtnnObject("ttnn.MemoryConfig.from_json")(operand.sharding)
        yield from call_lines(f"{name} = ttnn.to_memory_config", (TtnnObject(name), config), {}, 2)


def run_reproducer(path: Path, environment: Mapping[str, str], timeout: float | None) -> Outcome:
    command = [sys.executable, str(path.resolve())]
    try:
        run = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return Outcome(True, f"It did not end in {timeout:g} s")
    if not run.returncode:
        return Outcome(False)
    if run.returncode < 0:
        return Outcome(True, f"The process ended with signal {-run.returncode}")
    # The exception is the first line after the traceback's indented ones.
    raised = re.search(r"^([\w.]+): (.*)", run.stderr.rpartition("Traceback (most")[2], re.MULTILINE | re.DOTALL)
    if raised is None and (abort := abort_in(run.stdout)):
        return Outcome(True, f"ttsim aborted with {abort}")
    if raised is None:
        return Outcome(True, f"The process ended with status {run.returncode}")
    if raised[1].endswith("SkipTest"):
        return Outcome(False, raised[2].splitlines()[0])
    return Outcome(True, reason_of(Exception(raised[2])))
