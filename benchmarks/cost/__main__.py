"""Hold the cost model to calls that were timed on cards. Errors are shares of the measured time."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cost.fit import NAMES, fitted, left_out
from benchmarks.cost.rows import Timed, read_rows
from tico.program.cost.rates import FITTED, cycles_of

LARGE = 50e-6


def scores(rows: Sequence[Timed], seconds: np.ndarray) -> dict[str, Any]:
    measured, repeats = np.array([row.seconds for row in rows]), np.array([row.repeats for row in rows])
    families, sources = np.array([row.family for row in rows]), np.array([row.source for row in rows])
    errors = np.abs(seconds / measured - 1)

    def ratio(chosen: Any) -> float:
        return float((seconds * repeats)[chosen].sum() / (measured * repeats)[chosen].sum())

    def spread(chosen: Any) -> dict[str, float]:
        median, high = np.percentile(errors[chosen], (50, 90))
        return {"rows": int(chosen.sum()), "median": float(median), "90th percentile": float(high)}

    groups = {"matmul above 50 µs": (families == "matmul") & (measured > LARGE)}
    groups |= {family: families == family for family in sorted(set(families))}
    return {
        "total": ratio(slice(None)),
        "families": {name: spread(chosen) for name, chosen in groups.items() if chosen.any()},
        "sources": {source: ratio(sources == source) for source in dict.fromkeys(sources)},
    }


def tables(found: dict[str, Any]) -> list[str]:
    lines = ["| Calls | Rows | Median error | 90th percentile |", "|---|---|---|---|"]
    for name, row in found["families"].items():
        lines.append(f"| {name} | {row['rows']} | {row['median']:.0%} | {row['90th percentile']:.0%} |")
    lines += ["", "| Source | Predicted / measured |", "|---|---|"]
    return lines + [f"| {name} | {ratio:.2f} |" for name, ratio in (found["sources"] | {"all": found["total"]}).items()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("rows", type=Path, help="a JSON line for each timed call")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--leave-out", action="store_true", help="price each source by rates fitted to the others")
    how.add_argument("--fit", action="store_true", help="print rates fitted to these rows")
    options = parser.parse_args()
    try:
        rows = read_rows(options.rows)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{options.rows} is not a list of timed calls as docs/cost.md describes them: {error!r}")
    if len({row.source for row in rows}) < 1 + options.leave_out:
        parser.error(f"{options.rows} has {'only one source, so none can be left out' if rows else 'no rows'}")
    if options.fit:
        rates = {name: float(f"{cycles:.3g}") for name, cycles in zip(NAMES, fitted(rows)) if name in FITTED}
        return print(json.dumps(rates, indent=2))
    seconds = left_out(rows) if options.leave_out else np.array([cycles_of(row.work) / row.hertz for row in rows])
    found = scores(rows, seconds)
    print(json.dumps(found, indent=2) if options.json else "\n".join(tables(found)))


if __name__ == "__main__":
    main()
