"""Build the kernels of the witness rows with SFPI, on the mock of each chip, for as long as the budget allows.

The commit decides the order, so that rows which do not fit get their turn at another commit. Kernels are kept, and a
row whose kernels are there costs almost nothing.
"""

import argparse
import random
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).parents[3]
CHIPS = ("wormhole", "blackhole")


def in_turn(items, commit):
    return random.Random(commit).sample(list(items), len(items))


def compile_rows(rows, device, deadline, clock=time.monotonic):
    """How many rows were tried, and the errors. A row is begun only if the slowest so far would still fit."""
    from tico.errors import DeviceError

    tried, slowest, errors = 0, 0, []
    for row in rows:
        start = clock()
        if tried and start + slowest > deadline:
            break
        try:
            row.run(device)
        except DeviceError as error:
            errors.append(f"{row}: {error}")
        tried, slowest = tried + 1, max(slowest, clock() - start)
    return tried, errors


def on_chip(arch, commit, deadline):
    # The process that only starts the others does without torch.
    from tests.program.witness.test_witnesses import ROWS
    from tico.devices.ttnn.chips.mock import open_mock
    from tico.errors import DeviceError

    try:
        mock = open_mock(arch, compiles=True)
    except DeviceError as error:
        sys.exit(str(error))
    with closing(mock):
        tried, errors = compile_rows(in_turn(ROWS, commit + arch), mock, deadline)
    print(*errors, f"{arch}: compiled {tried} of {len(ROWS)} witness rows, and {len(errors)} failed.", sep="\n")
    return bool(errors)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.program.witness.compile", description=__doc__)
    parser.add_argument("--budget", type=float, default=300, metavar="SECONDS", help="for both chips together")
    parser.add_argument("--commit", help="take the order of that commit, and not of HEAD")
    parser.add_argument("--arch", choices=CHIPS, help="only this chip")
    options = parser.parse_args()
    deadline = time.monotonic() + options.budget
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    commit = options.commit or head.stdout.strip()
    if options.arch:
        return on_chip(options.arch, commit, deadline)
    statuses = []
    for done, arch in enumerate(in_turn(CHIPS, commit)):  # a process has one kind of mock
        share = (deadline - time.monotonic()) / (len(CHIPS) - done)
        arguments = [f"--arch={arch}", f"--commit={commit}", f"--budget={share}"]
        statuses.append(subprocess.run([sys.executable, "-m", __spec__.name, *arguments], cwd=ROOT).returncode)
    return any(statuses)


if __name__ == "__main__":
    sys.exit(int(main()))
