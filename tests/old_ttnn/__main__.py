"""Set up the old ttnn and its simulator if need be, and run its tests. Other arguments go to pytest."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.old_ttnn.install import ROOT, Installation


def main():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(prog="python -m tests.old_ttnn", description=__doc__)
    parser.add_argument("--dir", type=Path, default=cache / "tt-export/simulator", help="where it is installed (3 GB)")
    options, rest = parser.parse_known_args()
    installation = Installation(options.dir.resolve())
    installation.ensure()
    command = [installation.python, "-m", "pytest", "tests/old_ttnn", "-v", "--durations=0", "-p", "no:cacheprovider"]
    return subprocess.run(command + rest, cwd=ROOT, env=os.environ | installation.variables()).returncode


sys.exit(main())
