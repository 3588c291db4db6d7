"""Measure us and our peers side by side, and write the tables of docs/performance.md.

    python -m benchmarks.performance [--tables NAME ...] [--models NAME ...] [--repeats 3]

Prints each table, and exits with 1 if a target is missed. Only a run of every model writes the page. Needs Linux.
"""

import argparse
import os
import platform
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

from benchmarks.performance.arena import Arena
from benchmarks.performance.tables import TABLES
from tests.zoo import ZOO

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tt-export")


def markdown(rows):
    heading, *body = rows
    return "\n".join(
        [
            "| " + " | ".join(heading) + " |",
            "|---" * len(heading) + "|",
            *("| " + " | ".join(row) + " |" for row in body),
        ]
    )


def write(name, text):
    """Replace what stands between the page's two marks of that name."""
    before, rest = PAGE.read_text().split(f"<!-- {name} -->\n")
    PAGE.write_text(f"{before}<!-- {name} -->\n{text}\n{rest[rest.index('<!-- end -->') :]}")


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {os.cpu_count()} cores of {processor[1] if processor else platform.machine()} "
        f"({torch.backends.cpu.get_cpu_capability()}), with Python {platform.python_version()}, "
        f"torch {version('torch')} and transformers {version('transformers')}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=list(ZOO), default=list(ZOO))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="models at once, where a contestant needs just one core")
    parser.add_argument("--ttnn-python", default=sys.executable, help="an interpreter with tt-export and ttnn")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the exported files here, and use them again")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        arena = Arena(folder, CACHE / "peers", options.models, options.repeats, options.jobs, options.ttnn_python)
        for name in options.tables:
            table = markdown(TABLES[name](arena))
            print(f"{name}\n\n{table}\n", flush=True)
            if options.models == list(ZOO):
                write("machine", machine())
                write(name, f"{table}\n\nRounds: {options.repeats}.")
    if arena.missed:
        print(f"Short of a target: {'; '.join(arena.missed)}", file=sys.stderr)
    return int(bool(arena.missed))


if __name__ == "__main__":
    sys.exit(main())
