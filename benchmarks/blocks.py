"""Random transformer and convolution blocks on the mock: `python -m benchmarks.blocks [--arch CHIP] [--count N]`.

It exits with 1 if ttnn refuses a placed plan, or if a call's circular buffers take more of L1 than it declares.
"""

import argparse
import random
import sys
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch

import tico
from tests.lowering.place.blocks import random_block
from tests.lowering.place.capture import declared_bytes, run_on_the_mock
from tico.program.target import ARCHITECTURES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, default=ARCHITECTURES[0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    warnings.simplefilter("error", tico.TicoWarning)
    verdicts: Counter[str] = Counter()
    fullest: dict[str, float] = defaultdict(float)
    for seed in range(options.first, options.first + options.count):
        name, module, shapes = random_block(random.Random(seed))
        inputs: list[Any] = [torch.ones((), dtype=dtype).expand(shape) for shape, dtype in shapes]
        try:
            program, launches = run_on_the_mock(module, inputs, arch=options.arch)
        except (tico.TicoError, tico.TicoWarning) as error:
            verdicts["refused"] += 1
            print(f"{seed} {name}: {' '.join(str(error).split())[:900]}", flush=True)
            continue
        verdicts["placed" if program.is_placed else "plain"] += 1
        for call, launch in launches.items():
            fullest[call.function] = max(fullest[call.function], launch.buffer_bytes / declared_bytes(call))
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()), f"on the mock {options.arch}")
    print("\n".join(f"{name} takes up to {share:.0%} of the L1 that it declares" for name, share in fullest.items()))
    sys.exit(bool(verdicts["refused"]) or max(fullest.values(), default=0) > 1)


if __name__ == "__main__":
    main()
