"""docs/conformance.md, from the outcomes of a whole run."""

import textwrap
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

import torch

from tests.conformance.litert_notes import why_it_differs
from tests.conformance.reasons import kind_of

TEMPLATE = Path(__file__).with_name("page.md")


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def _grouped(pairs):
    """Rows of a reason and the entries that have it, the commonest first."""
    groups = defaultdict(set)
    for reason, name in pairs:
        groups[reason].add(name)
    return [(reason, _names(names)) for reason, names in sorted(groups.items(), key=lambda g: (-len(g[1]), g[0]))]


def _refusals(outcomes):
    def label(outcome):
        return f"{outcome.name} ({outcome.passed} samples pass)" if outcome.passed else outcome.name

    return _grouped((kind_of(outcome.name, text), label(outcome)) for outcome in outcomes for text in outcome.refusals)


def page(outcomes):
    statuses = Counter(outcome.status for outcome in outcomes)
    differing = [outcome for outcome in outcomes if outcome.litert_differences]
    sampled = [outcome for outcome in outcomes if outcome.status == "sampled"]
    passed = sum(outcome.passed for outcome in outcomes)
    agreed = sum(outcome.litert_agreed for outcome in outcomes)
    differed = sum(len(outcome.litert_differences) for outcome in outcomes)
    return TEMPLATE.read_text().format(
        torch=torch.__version__.partition("+")[0],
        litert=version("ai-edge-litert"),
        entries=len(outcomes),
        passed=statuses["passed"],
        sampled=statuses["sampled"],
        sampled_names=_names(f"{o.name} ({o.passed} of {o.passed + o.left_out})" for o in sampled) or "None.",
        refused=statuses["refused"],
        wrong=statuses["wrong"],
        without=statuses["no samples"],
        samples=passed,
        untried=sum(outcome.untried + outcome.left_out for outcome in outcomes if outcome.status == "refused"),
        agreed=agreed,
        differed=differed,
        not_run=passed - agreed - differed,
        differences=_table(["Why", "Entries"], _grouped((why_it_differs(o.name), o.name) for o in differing)),
        refusals=_table(["Reason", "Entries"], _refusals(outcomes)),
        wrong_names=_names(o.name for o in outcomes if o.faults) or "None.",
        passed_names=textwrap.fill(_names(o.name for o in outcomes if o.status == "passed"), 120),
    )
