"""One mixture of Qwen3-30B-A3B's shapes: `python -m benchmarks.experts [--experts 128]`.

Prints the processor time on `cpu` as a share of that of transformers, and the estimate for an n150 in `fast`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torch.export import Dim

import tico
from tests.experts.mixtures import of_real_size, tokens
from tico.devices.backend import Options
from tico.lowering import lower
from tico.program.cost.estimate import estimate
from tico.runtime.circle_model import open_model
from tico.runtime.inputs import graph_for, sizes_of

COUNTS = (1, 4, 32, 128, 2048)
MOST_ON_CPU = {torch.float32: 128, torch.bfloat16: 32}


def exported(module, dtype):
    return tico.convert(module, (tokens(5, 2048).to(dtype),), dynamic_shapes=[{1: Dim("tokens")}])


def shares_of_transformers(experts, dtype):
    module = of_real_size(experts).to(dtype)
    module.experts.config._experts_implementation = "grouped_mm"  # its default on a CPU
    for weight in module.parameters():
        weight.copy_(torch.randn(weight.shape[-2:]) / 32)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(module.state_dict(), checkpoint := Path(folder, "experts.pt"))
        module.load_state_dict(torch.load(checkpoint, mmap=True), assign=True)  # both read their weights from a file
        exported(module, dtype).save(path := Path(folder, "experts.circle"))
        with tico.load(path, "cpu") as session:
            for count in (count for count in COUNTS if count <= MOST_ON_CPU[dtype]):
                x, times = tokens(count, 2048).to(dtype), {session: [], module: []}
                for run in [session, module] * (3 if count > 4 else 10):
                    start = time.process_time()
                    run(x)
                    times[run].append(time.process_time() - start)
                yield count, f"{min(times[session]) / min(times[module]):.2f}"


def estimates(experts):
    entry, options = open_model(exported(of_real_size(experts), torch.bfloat16)).main, Options("fast")
    for count in COUNTS:
        program = lower(graph_for(entry, sizes_of(entry, [tokens(count, 2048).bfloat16()])), options)
        yield count, f"{estimate(program, options.target)['seconds'] * 1e3:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=128)
    experts = parser.parse_args().experts
    rows = {
        f"`cpu`, {dtype}, of transformers' time": dict(shares_of_transformers(experts, dtype)) for dtype in MOST_ON_CPU
    }
    rows |= {f"n150, {count} experts, ms": dict(estimates(count)) for count in (experts, 16)}
    print("| Tokens |", " | ".join(map(str, COUNTS)), "|")
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(row.get(count, "") for count in COUNTS), "|")


if __name__ == "__main__":
    main()
