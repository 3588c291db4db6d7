"""Estimated times on an n150 and a p150: `python -m benchmarks.speed [PART ...]`. No card is needed.

`layers` sets our encoder layers beside Tenstorrent's hand-tuned ones, `zoo` the placed plan beside the plain one, and
`attention` the fused call beside its parts. `planning` times the lowering itself, and `accuracy` holds `fast` to
PyTorch on the emulator. It exits with 1 if a target is missed.
"""

import argparse
import sys
import time
from itertools import product
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tico
from benchmarks.lowering import LEAST_CORRELATION, correlation
from benchmarks.speed.samples import real_inputs
from benchmarks.speed.tuned import TUNED, attention_seconds, seconds_of
from tests.lowering.place.blocks import Stack
from tests.zoo import ZOO
from tico.lowering import lower
from tico.program.cost.estimate import estimate
from tico.program.settings import Settings
from tico.program.target import ARCHITECTURES, target_of
from tico.runtime.circle_model import open_model

PLANS = {"plain": {"optimize": False}, "bf16": {}, "fast": {"precision": "fast"}}
BATCHES = 1, 8, 32
RESNET_MILLISECONDS = 3.09
"""Tenstorrent's kernels alone, for 16 images on an n150."""


def table(*columns):
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def row(*cells):
    print("| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells) + " |", flush=True)


def milliseconds(model, arch):
    """By plan."""
    programs = {name: lower(model.main.graph.copy(), Settings(arch=arch, **plan)) for name, plan in PLANS.items()}
    return {name: 1e3 * estimate(program, target_of(arch))["seconds"] for name, program in programs.items()}


def encoder(layers, length, is_bert):
    inputs = torch.zeros(8, length, 768), torch.ones(8, length, dtype=torch.bool)
    return open_model(tico.convert(Stack(layers, 12, 64, 3072, norm_first=not is_bert), inputs[: 1 + is_bert]))


def batched(name, batch):
    module, _, kwargs = ZOO[name].real()
    return open_model(tico.convert(module, (), tree_map_only(torch.Tensor, lambda x: torch.cat([x] * batch), kwargs)))


def layers(options):
    """A layer's time is what it adds to a stack, which leaves out the input's upload and the mask."""
    table("Layer, ms", "Card", "Published", "Tuned", *PLANS, "plain / bf16", "fast / tuned")
    for name, tuned in TUNED.items():
        one, three = (encoder(count, tuned.tokens, name == "BERT-base") for count in (1, 3))
        for arch in ARCHITECTURES:
            first = milliseconds(one, arch)
            ours = {plan: (total - first[plan]) / 2 for plan, total in milliseconds(three, arch).items()}
            theirs, published = 1e3 * seconds_of(tuned, target_of(arch)), tuned.published.get(arch)
            ratios = ours["plain"] / ours["bf16"], ours["fast"] / theirs
            row(name, target_of(arch).board, published or "", theirs, *ours.values(), *ratios)
            yield ratios[0] >= 1.5 and ratios[1] <= 1 and (not published or 1 / 1.5 <= theirs / published <= 1.5)


def zoo(options):
    table("Model, ms", "Batch", *(f"{target_of(arch).board} {plan}" for arch in ARCHITECTURES for plan in PLANS))
    for name in options.models or ZOO:
        for batch in sorted({*options.batches, *[16] * (name == "resnet50")}):
            model = batched(name, batch)
            times = [milliseconds(model, arch) for arch in ARCHITECTURES]
            row(name, batch, *(figure for on_a_card in times for figure in on_a_card.values()))
            yield all(on_a_card["bf16"] <= on_a_card["plain"] for on_a_card in times)
            if (name, batch) == ("resnet50", 16):
                yield times[0]["fast"] <= 1.25 * RESNET_MILLISECONDS


def planning(options):
    table("BERT-base layers", "Seconds to lower")
    seconds = []
    for count in (12, 120):
        with torch.device("meta"):
            module = Stack(count, 12, 64, 3072, norm_first=False)
        module.to_empty(device="cpu")  # planning reads no weight
        model = open_model(tico.convert(module, (torch.zeros(8, 384, 768), torch.ones(8, 384, dtype=torch.bool))))
        start = time.process_time()
        lower(model.main.graph, Settings())
        seconds.append(time.process_time() - start)
        row(count, seconds[-1])
    yield seconds[0] <= 2 and seconds[1] <= 12 * seconds[0]


def attention(options):
    """The parts are priced at their best: sharded over all cores, in bfp8, and with no moves between them."""
    table("Card", "Shapes", "Parts / fused, at least", "At batch, heads, tokens, size")
    shapes = list(product(BATCHES, (4, 12), (32, 128, 197, 384, 1500), (32, 64, 128)))
    for target in map(target_of, ARCHITECTURES):
        ratios = {shape: parts / fused for shape in shapes for fused, parts in [attention_seconds(*shape, target)]}
        row(target.board, len(shapes), min(ratios.values()), min(ratios, key=ratios.get))
        yield min(ratios.values()) >= 1


def accuracy(options):
    table("Model", "Inputs", "Lowest PCC in fast")
    for name in options.models or ZOO:
        module, _, example = ZOO[name].real()
        if not (inputs := real_inputs(name, module, example, options)):
            row(name, 0, "needs --images or --sounds")
            continue
        with (
            tico.load(tico.convert(module, (), example), "emulator", "fast", fallback=False) as session,
            torch.no_grad(),
        ):
            lowest = min(correlation(session(**one), tree_leaves(module(**one))) for one in inputs)
        row(name, len(inputs), f"{lowest:.4f}")
        yield lowest >= LEAST_CORRELATION["fast"] or ZOO[name].architecture.endswith(("LMHeadModel", "CausalLM"))


PARTS = {part.__name__: part for part in (layers, zoo, attention, planning, accuracy)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--models", nargs="+", choices=ZOO)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--images", nargs="+", type=Path, default=[], help="photographs")
    parser.add_argument("--sounds", nargs="+", type=Path, default=[], help="WAV files of English speech, at 16 kHz")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    return sum(not is_met for name in options.parts or PARTS for is_met in PARTS[name](options)) > 0


if __name__ == "__main__":
    sys.exit(main())
