"""Generate tico_schema/circle.py from circle.fbs. With --check, only say whether it is up to date.

Needs the flatc that the `lint` extra pins, since each version words its output differently.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
BINDINGS = HERE / "tico_schema" / "circle.py"


def generate() -> str:
    flatc = shutil.which("flatc", path=Path(sys.executable).parent) or "flatc"
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--python", "--gen-object-api", "--gen-onefile"]
        subprocess.run([flatc, *flags, "-o", folder, HERE / "circle.fbs"], check=True)
        return (Path(folder) / "circle_generated.py").read_text()


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        BINDINGS.write_text(generate())
    elif BINDINGS.read_text() != generate():
        sys.exit("The bindings do not match circle.fbs. Run: python schema/generate.py")
