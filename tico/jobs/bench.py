"""`tt-export run --bench`."""

import statistics
from collections.abc import Sequence
from time import perf_counter

import torch
from torch import Tensor

from tico.devices.registry import DEVICES
from tico.devices.ttnn.chips.card import is_simulated
from tico.ir import Entry
from tico.jobs.describe import estimate_text, time_text
from tico.runtime.loaded import LoadedModel

_WARM_UP_RUNS = 3  # the first compiles kernels, the second captures a trace


def bench(loaded: LoadedModel, entry: Entry, inputs: Sequence[Tensor], runs: int) -> list[str]:
    """Lines about the time from inputs on the host to outputs on the host."""
    seconds = [_timed_run(loaded, entry, inputs) for _ in range(_WARM_UP_RUNS + runs)][_WARM_UP_RUNS:]
    low, median, high = min(seconds), statistics.median(seconds), max(seconds)
    rate = runs / sum(seconds)
    throughput = f"{rate:,.1f} runs/s" if rate >= 1 else f"{rate:.3g} runs/s"
    if inputs and inputs[0].ndim > 1 and (batch := len(inputs[0])) > 1:
        throughput += f"; {rate * batch:,.1f} samples/s, if the first dimension ({batch}) is the batch"
    kind = "simulator" if loaded.capabilities.is_card and is_simulated() else loaded.device
    notes = [
        DEVICES[kind].timing or None,
        entry.graph.state_before and "Each run starts from the saved state.",
        loaded.options.timeout
        and loaded.capabilities.runs_programs
        and "--timeout waits for each call, which is slower.",
    ]
    return [
        f"Timed {runs} run{'s' * (runs > 1)} on {_setting(loaded, kind)}, after {_WARM_UP_RUNS} to warm up",
        f"  latency     median {time_text(median)}, from {time_text(low)} to {time_text(high)}",
        f"  throughput  {throughput}",
        *([f"  estimate    {estimate_text(loaded.report()['estimate'])}"] if DEVICES[kind].is_card else []),
        *(note for note in notes if isinstance(note, str)),
    ]


def _timed_run(loaded: LoadedModel, entry: Entry, inputs: Sequence[Tensor]) -> float:
    if entry.graph.state_before:  # or a cache would fill up
        loaded.reset()
    start = perf_counter()
    loaded.run(entry, inputs)
    return perf_counter() - start


def _setting(loaded: LoadedModel, kind: str) -> str:
    options = loaded.options
    if not loaded.capabilities.runs_programs:
        threads = torch.get_num_threads()
        return f"{kind} ({threads} thread{'s' * (threads > 1)})"
    details = [str(options.arch), options.precision + " with overrides" * bool(options.overrides)]
    if options.mesh and options.chips > 1:
        details.append("{}x{} chips, {} parallel".format(*options.mesh, options.parallel))
    return f"{kind} ({', '.join(details + ['traced'] * options.trace)})"
