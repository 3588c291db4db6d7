"""Time a pipeline on `cpu` against sentence-transformers, on texts of mixed lengths.

    python -m benchmarks.tasks FILE [--model ORG/NAME] [--texts 200]

FILE is that model, exported with --task embed. The times are CPU time on one thread.
"""

import argparse
import random
import time
from collections.abc import Callable

import torch
from sentence_transformers import SentenceTransformer

import tico
from tests.zoo import TEXT


def seconds(embed: Callable[[list[str]], object], calls: list[list[str]]) -> float:
    start = time.process_time()
    for texts in calls:
        embed(texts)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    chance, peer = random.Random(0), SentenceTransformer(options.model, device="cpu")
    # Most texts are a sentence, and a few are a page.
    texts = [" ".join(chance.choices(TEXT.split(), k=round(2 ** chance.uniform(2, 7.5)))) for _ in range(options.texts)]
    peer.encode(texts[:2])
    for name, calls in {"in one call": [texts], "one by one": [[text] for text in texts]}.items():
        with tico.pipeline(options.file, "cpu") as run:
            first, theirs, again = (seconds(embed, calls) for embed in (run, peer.encode, run))
        print(
            f"{name}: {again / theirs:.2f} of sentence-transformers' {theirs:.1f} s, and {first / theirs:.2f} at first"
        )


if __name__ == "__main__":
    main()
