"""`tt-export inspect`, and reports as text. Imports no torch and reads no weights."""

import os
from collections import Counter
from typing import Any

from tico.ir import Entry, Model, Value, graph_text, ops
from tico.ir.packed import stored_bytes
from tico.program import precision
from tico.program.cost.estimate import costliest
from tico.runtime.circle_model import open_model
from tico.support.terminal import printable
from tico.tasks.registry import task_name

_COSTLIEST = 5


def size_text(count: int) -> str:
    unit, size = next(
        ((unit, size) for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= size), ("", 0)
    )
    return f"{count / size:.1f} {unit}" if unit else f"{count} bytes"


def _bounded(output: Value) -> str:
    trim = output.made_by(ops.TRIM)
    return f", or shorter along dimension {' and '.join(map(str, trim.attrs['axes']))}" if trim else ""


def _entry_lines(name: str, entry: Entry) -> list[str]:
    graph = entry.graph
    counts = Counter(node.op.name for node in graph.all_nodes())
    optional = {at: f", optional: all {fill} if left out" for at, fill in entry.defaults.items()}
    return [
        f"Signature {name}",
        *(f"  input   {value.name}: {value.type}{optional.get(at, '')}" for at, value in enumerate(graph.inputs)),
        *(f"  state   {key}: {value.type}" for key, value in graph.state_before.items()),
        *(f"  output  {key}: {value.type}{_bounded(value)}" for key, value in zip(entry.output_names, graph.outputs)),
        f"Operators: {counts.total()}",
        *(f"  {count:6}  {op}" for op, count in counts.most_common()),
    ]


def describe_model(model: Model, title: str, *, graph: bool = False) -> str:
    constants = (value.data for entry in model.entries.values() for value in entry.graph.constants())
    weights = {data.key: stored_bytes(data) for data in constants if data}
    lines = [f"{title}, of which weights {size_text(sum(weights.values()))}"]
    if task := task_name(model):
        lines.append(f"Task: {task}")
    if formats := precision.stored(model):
        lines.append(f"Precision: {precision.summary(formats)}")
    for name, entry in model.entries.items():
        lines += _entry_lines(name, entry) + (graph_text(entry.graph).split("\n") if graph else [])
    return "\n".join(map(printable, lines))


def describe_file(path: str, *, graph: bool = False) -> str:
    return describe_model(open_model(path), f"{path}: {size_text(os.path.getsize(path))}", graph=graph)


def time_text(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 0.1 else 3}f} ms"


def estimate_text(found: dict[str, Any]) -> str:
    seconds, low, high = (time_text(found[key]) for key in ("seconds", "low", "high"))
    return f"{seconds}, likely from {low} to {high}, for the kernels alone on a {found['card']}"


def estimate_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    for name, figures in report.get("entries", {"": report}).items():
        found = figures["estimate"]
        lines.append(f"Estimate{f' for {name!r}' if name else ''}, not a measurement: {estimate_text(found)}")
        for row in costliest(found)[:_COSTLIEST]:
            times = f" ({row['count']} times)" * (row["count"] > 1)
            place = f" at {row['source']}" * bool(row["source"])
            share = row["seconds"] / found["seconds"]
            lines.append(f"  {share:4.0%}  {row['function']}{place}{times}, limited by {row['bound']}")
    return list(map(printable, lines))


def report_text(report: dict[str, Any]) -> str:
    lines = [f"The real ttnn accepted every call, on its mock {report['arch']}. The mock gives no numbers."]
    if "mesh" in report:
        lines.append("{}x{} chips, {} parallel. Each has:".format(*report["mesh"], report["parallel"]))
    for name, figures in report.get("entries", {"": report}).items():
        lines += [f"Signature {name}"] * bool(name) + _figure_lines(figures)
    return "\n".join(lines)


def _figure_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    for key, figure in report.items():
        if isinstance(figure, int):
            label = key.removesuffix("_bytes").replace("_", " ")
            lines.append(f"  {label:16} {size_text(figure) if key.endswith('_bytes') else figure}")
    lines.append(f"  {'host operators':16} {len(report['host_ops'])}")
    lines += [f"    {op['operator']} at {op['source']}: {op['reason']}" for op in report["host_ops"]]
    return lines + _unconfirmed_lines(report["unconfirmed"])


def _unconfirmed_lines(calls: list[dict[str, str]]) -> list[str]:
    if not calls:
        return [f"  {'unconfirmed':16} 0: real kernels have got every kind of call in it right, on the simulator"]
    places = Counter(f"{call['source']}: {call['kind']}".removeprefix(": ") for call in calls)
    return [
        f"  {'unconfirmed':16} {len(calls)}, of kinds that no real kernel has confirmed. "
        "`tt-export verify --layers --device simulator` checks them",
        *(printable(f"    {place}" + f" ({times} times)" * (times > 1)) for place, times in places.items()),
    ]
