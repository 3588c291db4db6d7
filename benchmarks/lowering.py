"""What lowering makes of each zoo model: host operators, launches and memory on the mock, accuracy on the emulator.

    python -m benchmarks.lowering [NAME ...] [--arch blackhole] [--files DIR] [--no-emulator] [--precision fast]

Prints a Markdown table, and exits with 1 if a model misses a target. With --files, the exported models and PyTorch's
results are kept in that directory and used again.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import tico
from benchmarks.memory import disagreements, largest_live_set
from tests.zoo import ZOO
from tico.devices.ttnn.chips.mock import open_mock
from tico.runtime.session import loaded_model

MOST_LAUNCHES = {"bert": 140, "vit": 150, "gpt2": 150, "resnet50": 120}
LEAST_CORRELATION = {"bf16": 0.995, "fast": 0.99}
MOST_PEAK = 1.1
COLUMNS = (
    "Model",
    "Host operators",
    "Calls",
    "Launches",
    "Peak, MB",
    "Peak / live set",
    "Steps off the allocator",
    "PCC",
)


def exported(name, directory):
    """The file, the model's arguments, and PyTorch's results."""
    path, golden = directory / f"{name}.circle", directory / f"{name}.pt"
    if not (path.exists() and golden.exists()):
        module, args, kwargs = ZOO[name].real()
        tico.convert(module, args, kwargs).save(path)
        with torch.no_grad():
            torch.save((args, kwargs, tree_leaves(module(*args, **kwargs))), golden)
    return path, *torch.load(golden)


def correlation(results, expected):
    """Of the output that correlates least."""
    pairs = zip(tree_leaves(dict(results) if isinstance(results, dict) else results), expected, strict=True)
    return float(
        torch.stack([torch.stack([a.flatten(), b.flatten()]).double().corrcoef()[0, 1] for a, b in pairs]).min()
    )


def measure(name, directory, mock, emulate, precision):
    """The table's row, and whether it meets every target."""
    path, args, kwargs, expected = exported(name, directory)
    with tico.load(path, "mock", precision, arch=mock.arch) as session:
        session(*args, **kwargs)
        report, runner = session.report(), loaded_model(session).latest_runner()
        zeros = [torch.zeros(x.shape, dtype=getattr(torch, x.dtype)) for x in runner.program.inputs]
        steps_off = len(disagreements(runner, mock, zeros))
    peak = report["peak_activation_bytes"]
    ratio = peak / largest_live_set(runner.program)
    pcc = None
    if emulate:
        with tico.load(path, "emulator", precision, arch=mock.arch) as session:
            pcc = correlation(session(*args, **kwargs), expected)
    launches, host_ops = report["launches"], len(report["host_ops"])
    is_met = not host_ops and not steps_off and ratio <= MOST_PEAK and launches <= MOST_LAUNCHES.get(name, launches)
    row = name, host_ops, report["calls"], launches, f"{peak / 1e6:.1f}", f"{ratio:.2f}", steps_off
    return (*row, "" if pcc is None else f"{pcc:.4f}"), is_met and (pcc is None or pcc >= LEAST_CORRELATION[precision])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ZOO))
    parser.add_argument("--arch", default="wormhole", choices=("wormhole", "blackhole"))
    parser.add_argument("--files", type=Path)
    parser.add_argument("--no-emulator", action="store_true")
    parser.add_argument("--precision", default="bf16", choices=LEAST_CORRELATION)
    options = parser.parse_args()
    if unknown := set(options.names) - set(ZOO):
        parser.error(f"the zoo has no {', '.join(sorted(unknown))}")
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    mock, missed = open_mock(options.arch), []
    with tempfile.TemporaryDirectory() as temporary:
        directory = options.files or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        for name in options.names or ZOO:
            row, is_met = measure(name, directory, mock, not options.no_emulator, options.precision)
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
            missed += [] if is_met else [name]
    mock.close()
    if missed:
        print(f"Short of a target: {', '.join(missed)}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
