"""Random transformer and convolution blocks on the mock: `python -m benchmarks.blocks [--arch CHIP] [--count N]`.

It exits with 1 if ttnn refuses a placed plan, or if a call's circular buffers take more of L1 than it declares.
"""

import argparse
import random
import sys
from collections import Counter, defaultdict
from itertools import count, islice

import tico
from tests.lowering.place.blocks import random_block
from tests.lowering.place.capture import declared_bytes, lowered_for, run_on_the_mock, with_any_sizes
from tico.devices.ttnn.chips.mock import open_mock
from tico.program.settings import Settings
from tico.program.target import ARCHITECTURES

BLOCKS_AN_EXPORT = 10


def blocks(seed: int):
    """One module with different sizes and precisions, since its export takes longer than a run."""
    name, module, draw = random_block(pick := random.Random(seed))
    model, cases = with_any_sizes(module, draw()), {}
    while len(cases) < BLOCKS_AN_EXPORT:
        cases[tuple(draw()), pick.choice(["bf16", "fast"])] = None
    return [(f"{seed} {name} on {shapes[0]} in {precision}", model, shapes, precision) for shapes, precision in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, default=ARCHITECTURES[0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    mock = open_mock(options.arch)
    verdicts: Counter[str] = Counter()
    fullest: dict[str, float] = defaultdict(float)
    cases = (case for seed in count(options.first) for case in blocks(seed))
    for name, model, shapes, precision in islice(cases, options.count):
        program = lowered_for(model, shapes, Settings(precision, arch=options.arch))
        try:
            if program.host_steps:
                raise tico.DeviceError(program.host_steps[0].reason)
            launches = run_on_the_mock(program, mock)
        except tico.TicoError as error:
            verdicts["refused"] += 1
            print(f"{name}: {' '.join(str(error).split())[:900]}", flush=True)
            continue
        verdicts["placed" if program.is_placed else "plain"] += 1
        for call, launch in launches.items():
            fullest[call.function] = max(fullest[call.function], launch.buffer_bytes / declared_bytes(call))
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()), f"on the mock {options.arch}")
    print("\n".join(f"{name} takes up to {share:.0%} of the L1 that it declares" for name, share in fullest.items()))
    sys.exit(bool(verdicts["refused"]) or max(fullest.values(), default=0) > 1)


if __name__ == "__main__":
    main()
