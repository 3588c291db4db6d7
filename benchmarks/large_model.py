"""Export a random-weight model of over 4 GB, inspect it, and verify it: `python -m benchmarks.large_model`.

It goes through the command line, as a user would. It needs about 10 GB of memory and 5 GB in the temporary folder.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = """
import torch
from torch import nn

WIDTH = 8192
layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(17)]
model, example_inputs = nn.Sequential(*layers), (torch.randn(2, WIDTH),)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, file = Path(folder, "large.py"), Path(folder, "large.circle")
        source.write_text(MODEL)
        # The export compares the written file with PyTorch, and exits 1 if they differ.
        for arguments in ([source, "-o", file], ["inspect", file]):
            subprocess.run([sys.executable, "-m", "tico_cli", *arguments], check=True)
        if file.stat().st_size <= 2**32:
            sys.exit("The file is not over 4 GiB.")


if __name__ == "__main__":
    main()
