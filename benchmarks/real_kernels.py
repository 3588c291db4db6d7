"""Whole models on ttnn's real kernels, beside the emulator: `python -m benchmarks.real_kernels [NAME ...]`.

Each row is an export, and `tt-export verify` on both devices. A figure is the relative L2 distance of an output
from PyTorch. It exits with 1 if a model fails `verify`, or loses more than twice what it does on the emulator.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SAMPLES = Path(__file__).parents[1] / "samples"
MINILM, RESNET, LAYER = (str(SAMPLES / f"{name}.py") for name in ("minilm", "resnet50", "transformer_layer"))
SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


class Run(NamedTuple):
    model: str
    options: str = ""
    export_options: str = ""


RUNS = {
    "minilm": Run(MINILM),
    "minilm-blackhole": Run(MINILM, "--arch blackhole"),
    "resnet50": Run(RESNET),
    # One block of prefill fills all of this cache but the three decoded tokens.
    "smollm2": Run(SMOLLM, export_options="--task generate --cache-size 64"),
    "layer-fp32": Run(LAYER, "--precision fp32"),
    "layer-traced": Run(LAYER, "--trace"),
    "layer-data-parallel": Run(LAYER, "--mesh 1x2"),
    "layer-tensor-parallel": Run(LAYER, "--mesh 1x2 --parallel tensor"),
}


def tt_export(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-m", "tico_cli", *words], stdout=subprocess.PIPE, text=True)


def errors(run: Run, file: str, device: str) -> dict[str, float] | None:
    """By output, from the table that `verify` prints. None if it fails."""
    done = tt_export("verify", file, "--against", run.model, "--device", device, "--no-fallback", *run.options.split())
    if done.returncode:
        print(done.stdout, file=sys.stderr)
        return None
    rows = (re.split(r"\s{2,}", line.strip()) for line in done.stdout.splitlines() if line.endswith(" ok"))
    return {name: float(rel_l2) for name, *_, rel_l2, _, _ in rows}


def measure(name: str, device: str) -> bool:
    run = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "model.circle"))
        tt_export(run.model, "-o", file, "--no-verify", *run.export_options.split()).check_returncode()
        emulated, start = errors(run, file, "emulator"), time.monotonic()
        real = errors(run, file, device)
    if not real or not emulated:
        print(f"| {name} | | fails | | | |", flush=True)
        return False
    seconds = time.monotonic() - start
    for output, error in real.items():
        figures = f"{error:g} | {emulated[output]:g} | {error / emulated[output]:.1f}"
        print(f"| {name} | {output} | {figures} | {seconds:.0f} |", flush=True)
    return all(error <= 2 * emulated[output] for output, error in real.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(RUNS)}  [default: all]")
    parser.add_argument("--device", choices=["simulator", "ttnn"], default="simulator")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in RUNS]:
        parser.error(f"there is no run named {unknown[0]}")
    print("| Run | Output | Kernels | Emulator | Ratio | Seconds |\n|---|---|---|---|---|---|")
    passed = [measure(name, options.device) for name in options.names or RUNS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
