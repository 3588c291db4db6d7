"""What `choose_precision` gives on pretrained models, and whether its bound holds on texts that it has not seen.

python -m benchmarks.precision [minilm gpt2]
"""

import argparse
import sys

import torch
import transformers
from torch.utils import _pytree as pytree

import tico
from tests.zoo import TEXT, ZOO
from tico.program.precision import summary
from tico.runtime.session import loaded_model

CALIBRATION = [
    TEXT,
    "Could you move my appointment to Thursday? The train is cancelled again, and I will not be there before noon.",
    "Mix 250 g of flour with 3 eggs and a pinch of salt. Rest the dough for 30 minutes, roll it out to 2 mm, and cut "
    "it into strips. Boil them for four minutes; meanwhile, brown the butter with the sage and grate the cheese.",
]
UNSEEN = [
    "The committee met twice in March and could not agree on the budget. Two members wanted the old bridge repaired, "
    "three preferred a ferry, and the chair abstained, so the question went to a public vote in the autumn. " * 3,
    "Enzymes lower the activation energy of a reaction without being consumed by it, and most work only within a "
    "narrow range of temperature and acidity.",
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n    return sum(values) / len(values)\n",
    "Am Sonntag bleibt die Bäckerei geschlossen, weil der Ofen repariert wird.",
    "Q3: revenue 4,180 (+7.2%), costs 3,905, staff 212; Q4: revenue 3,960 (-5.3%), costs 4,011, staff 198.",
    "Thanks!",
]


def matrix_bytes(session):
    return sum(
        call.args[1].spec.nbytes
        for call in loaded_model(session).latest_runner().program.calls
        if call.function == "ttnn.linear"
    )


def pcc(actual, expected):
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    return min(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].item() for a, b in pairs)


def measure(name, min_pcc):
    module, args, kwargs = ZOO[name].real()
    tokenizer = transformers.AutoTokenizer.from_pretrained(ZOO[name].repository, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encoded(text):
        tokens = tokenizer(text, padding="max_length", truncation=True, max_length=128, return_tensors="pt")
        return {key: tokens[key] for key in kwargs}

    model = tico.convert(module, args, kwargs)
    formats = tico.choose_precision(model, map(encoded, CALIBRATION), min_pcc)
    with torch.no_grad():
        cases = [(inputs, module(**inputs)) for inputs in map(encoded, UNSEEN)]
    sizes, results = {}, {}
    for precision in ("bf16", "auto"):
        with tico.load(model, device="emulator", precision=precision, fallback=False) as session:
            sizes[precision] = matrix_bytes(session)
            results[precision] = [(session(**inputs), expected) for inputs, expected in cases]
    share, found = sizes["auto"] / sizes["bf16"], [pcc(*pair) for pair in results["auto"]]
    held = sum(figure >= min_pcc for figure in found)
    centred = min(pcc(*pytree.tree_map(lambda x: x - x.mean(-1, keepdim=True), pair)) for pair in results["auto"])
    in_bf16 = min(pcc(*pair) for pair in results["bf16"])
    figures = f"{share:.1%} | {held} of {len(found)} | {min(found):.4f} | {centred:.4f} | {in_bf16:.4f}"
    print(f"| {name} | {summary(formats)} | {figures} |", flush=True)
    return held == len(found) and share <= 0.6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "gpt2"])
    parser.add_argument("--min-pcc", type=float, default=0.99)
    options = parser.parse_args()
    print("| Model | Choice | Matrices, of bf16 | Texts that hold | Worst PCC | Rows centred | Worst in bf16 |")
    print("|---" * 7 + "|")
    held = [measure(name, options.min_pcc) for name in options.models]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
