"""The tables of the page. Each function returns its rows, the heading first."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import tico
from benchmarks.performance.arena import Failed, column, median, ratios, spread
from benchmarks.performance.contestants import timed
from tests.zoo import ZOO
from tico.runtime.circle_model import open_model

MB, MS = 1e6, 1e-3
LAYERS = 125
"""Ten times as many make 20,000 operators."""


def export(arena):
    samsung, cases = arena.peer("samsung"), {name: arena.case(name) for name in arena.models}

    def row(name):
        case, weights = cases[name], arena.weight_bytes(name) / MB
        results = arena.rounds(
            floor=arena.contestant("floor", case=case),
            ours=arena.contestant("export", case=case),
            samsung=arena.contestant("export", case=case, python=samsung, variables={"PYTHONPATH": ""}),  # not our tico
            may_fail=["samsung"],
        )
        floor, ours, theirs = results["floor"], results["ours"], results.get("samsung")

        def above_floor(side):
            return [(this["peak"] - that["peak"]) / MB for this, that in zip(side, floor)]

        bound = weights / 4 + 100
        return [
            name,
            median(column(floor)),
            arena.judged(ratios(ours, floor), f"export of {name}", most=1.3),
            arena.judged(ratios(theirs, ours), f"{name} against TICO", least=5, digits=1) if theirs else "fails",
            f"{weights:.0f}",
            arena.judged(above_floor(ours), f"export's memory for {name}", most=bound, digits=0),
            f"{bound:.0f}",
            spread(above_floor(theirs), 0) if theirs else "",
        ]

    heading = ["Model", "Floor, s", "Ours / floor", "TICO / ours", "Weights, MB", "Our peak, MB", "Bound", "TICO's"]
    return [heading, *arena.rows(row, arena.models)]


def growth(arena):
    small, large = arena.rounds(
        small=arena.contestant("growth", layers=LAYERS, path="model.circle"),
        large=arena.contestant("growth", layers=LAYERS * 10, path="model.circle"),
    ).values()
    rows = [["Stage", *(f"{side[0]['operators']:,} operators, s" for side in (small, large)), "Ratio"]]
    for stage, key in {"Export": "export", "Opening the file": "open", "Lowering": "lowering"}.items():
        ratio = arena.judged(ratios(large, small, key), f"growth of {key}", most=12, digits=1)
        rows.append([stage, median(column(small, key), 2), median(column(large, key), 2), ratio])
    return rows


def start(arena):
    def command(*words):
        return lambda: {"seconds": min(timed(subprocess.run, words, capture_output=True, check=True)[0] for _ in "123")}

    ours = Path(sys.executable).with_name("tt-export")
    files = {
        f"`inspect` of {name}": command(ours, "inspect", arena.case(name) / "model.circle") for name in arena.models
    }
    results = arena.rounds(torch=command(sys.executable, "-c", "import torch"), help=command(ours, "--help"), **files)
    slowest = max(files, key=lambda name: np.median(column(results[name])))
    rows = [["Command", "Seconds", "To `import torch`"], ["`import torch`", median(column(results["torch"]), 2), ""]]
    for label, name in (("`--help`", "help"), (f"{slowest}, the slowest", slowest)):
        ratio = arena.judged(ratios(results[name], results["torch"]), label, most=0.25)
        rows.append([label, median(column(results[name]), 2), ratio])
    return rows


def _require_agreement(results, tolerance=1e-3):
    expected = np.array(results["eager"][0]["sample"])
    for name, side in results.items():
        if name != "emulator" and not np.abs(side[0]["sample"] - expected).max() <= tolerance * np.abs(expected).max():
            raise Failed(f"{name} does not compute what PyTorch does")


def latency(arena):
    litert, cases = arena.peer("litert"), {name: arena.case(name) for name in arena.models}

    def row(name):
        cells = [name]
        for threads in (1, 2):
            options = {"case": cases[name], "threads": threads}
            emulator = {"emulator": arena.contestant("session", device="emulator", **options)} if threads == 2 else {}
            results = arena.rounds(
                eager=arena.contestant("eager", **options),
                cpu=arena.contestant("session", device="cpu", **options),
                litert=arena.contestant("litert", python=litert, **options),
                **emulator,
            )
            _require_agreement(results)
            eager = results["eager"]
            cells.append(median(column(eager, unit=MS), 0))
            cells.append(arena.judged(ratios(results["cpu"], eager), f"{name} on cpu", most=1))
            cells.append(spread(ratios(results["litert"], eager)))
        return [*cells, arena.judged(ratios(results["emulator"], eager), f"{name} on the emulator", most=5, digits=1)]

    heading = ["Model", "One thread: eager, ms", "`cpu`", "LiteRT", "Two: eager, ms", "`cpu`", "LiteRT", "`emulator`"]
    return [heading, *arena.rows(row, arena.models, alone=True)]


def generation(arena):
    def row(name):
        repository, path = ZOO[name].repository, arena.folder / f"{name}-generation.circle"
        if not path.exists():
            module = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
            tico.convert_for_generation(module, transformers.AutoTokenizer.from_pretrained(repository)).save(path)
        cells = [name]
        for threads in (1, 2):
            theirs, ours = arena.rounds(
                theirs=arena.contestant("transformers_generation", repository=repository, threads=threads),
                ours=arena.contestant("our_generation", path=path, threads=threads),
            ).values()
            if ours[0]["tokens"] != theirs[0]["tokens"]:
                raise Failed(f"{name} does not write what transformers does")
            cells.append(median(column(theirs, "rate"), 0))
            cells.append(arena.judged(ratios(ours, theirs, "rate"), f"generation with {name}", least=1.2))
        return cells

    heading = ["Model", "One thread: `transformers`, tokens/s", "Ours / theirs", "Two: tokens/s", "Ours / theirs"]
    names = [name for name in arena.models if ZOO[name].architecture in ("GPT2LMHeadModel", "LlamaForCausalLM")]
    return [heading, *arena.rows(row, names, alone=True)]


def opening(arena):
    cases = {name: arena.case(name) for name in arena.models}

    def row(name):
        def on_mock(cache):
            variables = {"TT_EXPORT_CACHE": cache}
            return arena.contestant("opening", case=case, device="mock", python=arena.ttnn_python, variables=variables)

        def first_load():
            shutil.rmtree(cache, ignore_errors=True)
            return on_mock(cache)()

        case = cases[name]
        with tempfile.TemporaryDirectory(dir=arena.folder) as cache:
            on_cpu = arena.contestant("opening", case=case, device="cpu")
            cpu, first, later = arena.rounds(cpu=on_cpu, first=first_load, later=on_mock(cache)).values()
        largest = max(value.nbytes for value in open_model(case / "model.circle").main.graph.constants())
        return [
            name,
            f"{arena.weight_bytes(name) / MB:.0f}",
            f"{largest / MB:.0f}",
            spread(column(cpu, "peak", MB), 0),
            spread(column(first, "peak", MB), 0),
            median(column(first), 2),
            spread(ratios(later, first)),
        ]

    heading = ["Model", "Weights, MB", "The largest", "`cpu`, MB", "`mock`, MB", "First load, s", "Cached / first"]
    return [heading, *arena.rows(row, arena.models)]


def mock(arena):
    cases = {name: arena.case(name) for name in arena.models}

    def row(name):
        options = {"case": cases[name], "python": arena.ttnn_python, "variables": {"TT_EXPORT_CACHE": "off"}}
        times = arena.rounds(both=arena.contestant("host_time", **options))["both"]
        estimate = arena.contestant("roofline", **options)()
        return [
            name,
            median(column(times, "script", MS)),
            arena.judged([both["ours"] / both["script"] for both in times], f"host time of {name}", most=1.1),
            str(estimate["launches"]),
            f"{estimate['dram_bytes'] / MB:.0f}",
            f"{estimate['flops'] / 1e9:.1f}",
            f"{estimate['bound_seconds'] / MS:.2f}",
        ]

    heading = ["Model", "Script, ms", "Session / script", "Launches", "DRAM, MB", "GFLOP", "Estimated bound, ms"]
    return [heading, *arena.rows(row, arena.models)]


TABLES = {table.__name__: table for table in (export, growth, start, opening, latency, generation, mock)}
