"""Real models on two chips: the real ttnn's verdict on its mock, and accuracy on the emulator.

    python -m benchmarks.meshes [NAME ...]

Prints a Markdown table, and exits with 1 if a model misses a target.
"""

import argparse
import re
import sys

import torch
from torch.utils._pytree import tree_leaves

import tico
from benchmarks.lowering import LEAST_CORRELATION, correlation
from tests.zoo import ZOO
from tico.runtime.session import loaded_model

MESH = (1, 2)
# name: (what is split, batch)
CASES = {"resnet50": ("data", 3), "bert": ("tensor", 1), "gpt2": ("tensor", 1)}
BLOCK = re.compile(r"\.(layer|h)\.\d+\.")
COLUMNS = (
    *("Model", "Parallel", "Batch", "Host operators", "Launches", "All-reduces"),
    *("Weights a chip, MB", "Block matrices on a chip", "PCC"),
)


def block_bytes(module):
    """What the matrices of PyTorch's own attention and MLP blocks take in bfloat16."""
    return sum(2 * x.numel() for name, x in module.named_parameters() if x.ndim == 2 and BLOCK.search(name))


def split_matrix_bytes(session):
    """What the matrices that differ from chip to chip take on each."""
    specs = (weight.tensor.spec for weight in loaded_model(session).latest_runner()._lowered.split_weights)
    return sum(spec.nbytes for spec in specs if spec.shape[0] > 1)


def measure(name):
    """The table's row, and whether it meets every target."""
    parallel, batch = CASES[name]
    module, args, kwargs = ZOO[name].real()
    kwargs = {key: torch.cat([x.roll(40 * row, -1) for row in range(batch)]) for key, x in kwargs.items()}
    with torch.no_grad():
        expected = tree_leaves(module(*args, **kwargs))
    model = tico.convert(module, args, kwargs)
    with tico.load(model, device="mock", mesh=MESH, parallel=parallel) as session:
        session(*args, **kwargs)
        report = session.report()
        share = split_matrix_bytes(session) / block_bytes(module) if parallel == "tensor" else None
    with tico.load(model, device="emulator", mesh=MESH, parallel=parallel) as session:
        pcc = correlation(session(*args, **kwargs), expected)
    hosted, reduces = len(report["host_ops"]), report.get("all_reduces", 0)
    is_split = parallel == "data" or (share == 0.5 and reduces == 2 * module.config.num_hidden_layers)
    row = (
        *(name, parallel, batch, hosted, report["launches"], reduces),
        *(f"{report['weight_bytes'] / 1e6:.1f}", "" if share is None else f"{share:.1%}", f"{pcc:.4f}"),
    )
    return row, is_split and not hosted and pcc >= LEAST_CORRELATION["bf16"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    missed = []
    for name in names:
        row, passed = measure(name)
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        missed += [name] * (not passed)
    if missed:
        sys.exit(f"These miss a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
