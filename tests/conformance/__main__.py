"""Run PyTorch's OpInfo samples through tt-export. A run of every entry rewrites docs/conformance.md."""

import argparse
import gc
import json
import sys
from collections import Counter
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from tests.conformance.page import page
from tests.conformance.run import Outcome, run_entry
from tests.conformance.samples import entries

ROOT = Path(__file__).parents[2]


def _options():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="entries to run; * and ? match as in a shell")
    parser.add_argument("--results", type=Path, default=ROOT / "generated/conformance.jsonl", help="one line an entry")
    parser.add_argument("--resume", action="store_true", help="keep earlier results, but for wrong ones")
    parser.add_argument("--every-sample", action="store_true", help="go on with an entry however often it is refused")
    parser.add_argument("--most", type=int, metavar="N", help="take a seeded choice of N samples from a larger entry")
    return parser.parse_args()


def _earlier(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {outcome.name: outcome for outcome in (Outcome(**json.loads(line)) for line in lines)}


def main():
    options = _options()
    torch.set_num_threads(1)
    names = list({name: None for pattern in options.names for name in entries() if fnmatchcase(name, pattern)})
    if not names:
        print(f"No OpInfo entry matches {' '.join(options.names)}.", file=sys.stderr)
        return 2
    gc.freeze()  # torch.export collects garbage often, and the entries are many objects
    outcomes = _earlier(options.results) if options.resume else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        if name in outcomes and not outcomes[name].faults and (options.most or not outcomes[name].left_out):
            continue
        outcomes[name] = outcome = run_entry(entries()[name], options.every_sample, options.most)
        with options.results.open("a") as file:
            print(json.dumps(asdict(outcome)), file=file)
        details = [*outcome.faults, *outcome.refusals][:1]
        print(f"{name}: {outcome.status}, {outcome.passed} of {outcome.samples}", *details, sep="; ", flush=True)
    chosen = [outcomes[name] for name in names]
    if len(names) == len(entries()):
        (ROOT / "docs/conformance.md").write_text(page(chosen))
    print(", ".join(f"{count} {status}" for status, count in Counter(outcome.status for outcome in chosen).items()))
    return int(any(outcome.faults for outcome in chosen))


if __name__ == "__main__":
    sys.exit(main())
