"""Set up the simulator if need be, and run its tests. Other arguments go to pytest."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.old_ttnn.install import ROOT, Installation


def main():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(prog="python -m tests.old_ttnn", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the cases that CI runs")
    parser.add_argument("--dir", type=Path, default=cache / "tt-export/simulator", help="where it is installed (3 GB)")
    parser.add_argument("--env", action="store_true", help="run nothing, but print its variables for a shell")
    options, rest = parser.parse_known_args()
    installation = Installation(options.dir.resolve())
    installation.ensure()
    if options.env:
        print(installation.exports())
        return 0
    command = [installation.python, "-m", "pytest", "tests/old_ttnn", "-v", "--durations=0", "-p", "no:cacheprovider"]
    command += ["-k", "quick"] * options.quick + rest
    return subprocess.run(command, cwd=ROOT, env=os.environ | installation.variables()).returncode


sys.exit(main())
