"""The estimate in a report: the time of a Program's kernels on a card, call by call."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from tico.program.calls import FUNCTIONS
from tico.program.cost.launches import launches_of
from tico.program.cost.rates import cycles_by_resource, cycles_of
from tico.program.listing import format_source
from tico.program.specs import INT32
from tico.program.steps import Call, DeviceTensor, Program, map_tensors
from tico.program.target import Target

_SPREAD = 1.65
"""Each of seven whole profiles was within this factor of its estimate, with rates fitted to the others."""
USUAL_CONTEXT = 512
"""The tokens that a sequence holds on average, on its way to 1,024."""


def estimate(program: Program, target: Target, context: int = USUAL_CONTEXT) -> dict[str, Any]:
    """Attention over a paged cache is priced for sequences of `context` tokens."""
    rows = [_row(_with_context(call, context), target) for call in program.all_calls]
    seconds = math.fsum(row["seconds"] for row in rows)
    return {"card": target.name, "seconds": seconds, "low": seconds / _SPREAD, "high": seconds * _SPREAD, "calls": rows}


def costliest(found: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of an estimate, summed over the calls that one source line makes alike, as in a model's layers."""
    seconds: Counter[tuple[str, str, str]] = Counter()
    counts: Counter[tuple[str, str, str]] = Counter()
    for row in found["calls"]:
        key = row["function"], row["source"], row["bound"]
        seconds[key] += row["seconds"]
        counts[key] += 1
    return [
        {"function": key[0], "source": key[1], "bound": key[2], "seconds": total, "count": counts[key]}
        for key, total in seconds.most_common()
        if total
    ]


def _with_context(call: Call, context: int) -> Call:
    """The call with a page table that ends there."""
    caches = FUNCTIONS[call.function].caches
    if not caches:
        return call
    most = math.ceil(max(context, call.args[0].shape[2]) / call.args[caches[0]].shape[2])

    def cut(x: DeviceTensor) -> DeviceTensor:
        is_table = x.dtype is INT32 and len(x.shape) == 2
        return DeviceTensor(x.spec.like(shape=(x.shape[0], min(x.shape[1], most)))) if is_table else x

    args, kwargs = map_tensors((call.args, call.kwargs), cut)
    return replace(call, args=args, kwargs=kwargs)


def _row(call: Call, target: Target) -> dict[str, Any]:
    launches = launches_of(call, target)
    resources: Counter[str] = Counter()
    for work in launches:
        resources.update(cycles_by_resource(work))
    return {
        "function": call.function,
        "source": format_source(call.source),
        "seconds": sum(map(cycles_of, launches)) / target.hertz,
        "bound": max(resources, key=resources.__getitem__, default=""),
    }
