"""How many single ATen calls lower with no host operator and are accepted by the real ttnn on its mock.

    python -m benchmarks.op_variations ROWS.jsonl [--op TEXT] [--sample N] [--results FILE [--retry]] [--no-mock]

A row is {"op": "aten.add.Tensor", "args": [...], "kwargs": {...}}, where {"shape": [...], "dtype": "float32"} stands
for a tensor. Every tensor is an input of the model, unless --constant-weights is given. Exits with 1 below 99%.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

TARGET = 0.99
ROWS_AN_EXPORT = 40
SECONDS_A_ROW = 120
PASSED = ("accepted", "lowered")
WEIGHTS = {
    "aten.convolution.default": (1, 2),
    "aten.addmm.default": (0, 2),
    "aten.embedding.default": (0,),
    "aten._native_batch_norm_legit_no_training.default": (1, 2, 3, 4),
}
"""The arguments that a real model has as constants."""

Rows = dict[int, dict[str, Any]]
"""By line number."""


def is_tensor(item: Any) -> bool:
    return isinstance(item, dict) and "shape" in item


def exported(rows: list[dict[str, Any]], constant_weights: bool) -> list[Any]:
    """A Graph for each row. They share one export, which costs far more than a row in it does."""
    import torch
    from torch.utils._pytree import tree_leaves, tree_map

    import tico
    from tico.ir import Graph
    from tico.runtime.structure import unflatten

    def arguments(row: dict[str, Any]) -> list[Any]:
        weights = WEIGHTS.get(row["op"], ()) if constant_weights else ()
        return [
            torch.rand(x["shape"]) if place in weights and is_tensor(x) else x for place, x in enumerate(row["args"])
        ]

    calls = [(arguments(row), row.get("kwargs", {})) for row in rows]
    functions = [reduce(getattr, row["op"].split("."), torch.ops) for row in rows]

    class Calls(torch.nn.Module):
        def forward(self, tensors: list[torch.Tensor]) -> list[Any]:
            remaining = iter(tensors)
            given = tree_map(lambda item: next(remaining) if is_tensor(item) else item, calls, is_leaf=is_tensor)
            return [function(*args, **kwargs) for function, (args, kwargs) in zip(functions, given)]

    described = filter(is_tensor, tree_leaves(calls, is_leaf=is_tensor))
    tensors = [torch.empty(item["shape"], dtype=getattr(torch, item["dtype"])) for item in described]
    entry = tico.convert(Calls().eval(), (tensors,))._model.main

    def part(place: int) -> Graph:
        whole = entry.graph.copy()
        graph = Graph(whole.inputs, whole.nodes, tree_leaves(unflatten(entry.result, whole.outputs)[place]))
        whole.end.remove()
        return Graph([x for x in graph.inputs if x.uses], graph.nodes, graph.outputs).copy()

    return [part(place) for place in range(len(rows))]


def graphs(rows: Rows, constant_weights: bool) -> Iterator[tuple[int, Any]]:
    """Each row's Graph, or the error that its export ended in."""
    try:
        made = exported(list(rows.values()), constant_weights)
    except Exception as error:
        if len(rows) > 1:
            for line, row in rows.items():
                yield from graphs({line: row}, constant_weights)
            return
        made = [error]
    yield from zip(rows, made)


def open_mock_without_data(arch: str) -> Any:
    """The mock keeps no numbers, so allocating a tensor stands in for tilizing and uploading it."""
    from tico.devices.ttnn.chips.mock import open_mock
    from tico.program.specs import Memory

    mock: Any = open_mock(arch)
    upload = mock.upload

    def allocate(data: Any, spec: Any) -> Any:
        if spec.memory is Memory.HOST:
            return upload(data, spec)
        dtype, layout, memory = mock.resolve((spec.dtype, spec.layout, spec.memory))
        return mock.ttnn.allocate_tensor_on_device(mock.ttnn.Shape(spec.shape), dtype, layout, mock.handle, memory)

    mock.upload = allocate
    return mock


def judge(graph: Any, mock: Any, options: argparse.Namespace) -> tuple[str, str]:
    """The outcome and its reason."""
    from tico.devices.backend import Options
    from tico.devices.ttnn.execution.executor import Executor
    from tico.devices.ttnn.execution.store import Store
    from tico.lowering import lower

    if isinstance(graph, Exception):
        return "not exported", str(graph)
    try:
        program = lower(graph, Options(precision=options.precision, arch=options.arch))
    except Exception as error:
        return "not lowered", repr(error)
    if program.host_steps:
        return "host", "; ".join(f"{step.operator}: {step.reason}" for step in program.host_steps)
    if mock is None:
        return "lowered", ""
    try:
        Executor(program, Store(mock), blind=True)([])
    except Exception as error:
        return "refused by ttnn", str(error)
    return "accepted", ""


def work(rows: Rows, options: argparse.Namespace) -> None:
    """Append each row's outcome to the results. A row counts as crashed until it has another."""
    mock = None if options.no_mock else open_mock_without_data(options.arch)
    lines = list(rows)
    with options.results.open("a", buffering=1) as results:
        for start in range(0, len(lines), ROWS_AN_EXPORT):
            batch = {line: rows[line] for line in lines[start : start + ROWS_AN_EXPORT]}
            for line, graph in graphs(batch, options.constant_weights):
                print(json.dumps([line, "crashed", ""]), file=results)
                signal.alarm(SECONDS_A_ROW)
                print(json.dumps([line, *judge(graph, mock, options)]), file=results)
                signal.alarm(0)
            if mock is not None:
                mock.handle.clear_program_cache()


def recorded(path: Path) -> list[list[Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def outcomes(path: Path) -> dict[int, tuple[str, str]]:
    return {line: (outcome, reason) for line, outcome, reason in recorded(path)}


def run(rows: Rows, options: argparse.Namespace) -> None:
    """In a child process, and in another from the next row on whenever ttnn ends one."""
    known = outcomes(options.results)
    settled = {"accepted", *["lowered"] * options.no_mock}
    again = {line for line, (outcome, _) in known.items() if outcome not in settled}
    again = again if options.retry else {line for line in again if known[line][0] == "lowered"}
    pending = {line: row for line, row in rows.items() if line not in known or line in again}
    while pending:
        before = len(recorded(options.results))
        child = multiprocessing.get_context("spawn").Process(target=work, args=(pending, options))
        child.start()
        child.join()
        tried = {line for line, *_ in recorded(options.results)[before:]}
        if not tried:
            sys.exit("No row could be tried: see the error above.")
        pending = {line: row for line, row in pending.items() if line not in tried}


def chosen_rows(options: argparse.Namespace) -> Rows:
    by_operator: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    for line, text in enumerate(options.rows.read_text().splitlines(), 1):
        if text.strip() and any(part in (row := json.loads(text))["op"] for part in options.op or [""]):
            by_operator[row["op"]].append((line, row))
    chosen: Rows = {}
    for rows in by_operator.values():
        count = min(options.sample or len(rows), len(rows))
        chosen.update(rows[place * len(rows) // count] for place in range(count))
    return chosen


def summarize(rows: Rows, options: argparse.Namespace) -> bool:
    known = outcomes(options.results)
    failed = defaultdict(list)
    for line, row in rows.items():
        outcome, reason = known[line]
        if outcome not in PASSED:
            failed[row["op"], outcome].append((line, " ".join(reason.split())[:300]))
    for (operator, outcome), cases in failed.items():
        print(f"{operator}: {len(cases)} {outcome}, such as line {cases[0][0]}: {cases[0][1]}")
    counts = Counter(known[line][0] for line in rows)
    passed = sum(counts[outcome] for outcome in PASSED)
    where = "by lowering alone" if options.no_mock else f"on the {options.arch} mock"
    print(f"{passed} of {len(rows)} rows ({passed / len(rows):.2%}) pass {where}: {dict(counts)}")
    return passed >= TARGET * len(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--op", action="append", help="only operators whose name contains this; may be repeated")
    parser.add_argument("--sample", type=int, help="at most so many rows of each operator, evenly spread")
    parser.add_argument("--results", type=Path, help="keep the outcomes here, and skip the rows that have one")
    parser.add_argument("--retry", action="store_true", help="try the rows again that failed in --results")
    parser.add_argument("--no-mock", action="store_true", help="only export and lower, which needs no ttnn")
    parser.add_argument("--constant-weights", action="store_true", help="of convolutions, addmm, tables, batch norms")
    parser.add_argument("--arch", choices=("wormhole", "blackhole"), default="wormhole")
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()
    if not options.rows.is_file():
        parser.error(f"there is no file {options.rows}")
    if not (rows := chosen_rows(options)):
        parser.error("no row is chosen")
    with tempfile.TemporaryDirectory() as directory:
        options.results = options.results or Path(directory, "results.jsonl")
        run(rows, options)
        return 0 if summarize(rows, options) else 1


if __name__ == "__main__":
    sys.exit(main())
