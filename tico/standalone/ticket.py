"""A problem as Markdown. Text from the model or from ttnn stands only inside code blocks."""

from __future__ import annotations

import importlib.metadata
import platform
import re
from collections import Counter
from collections.abc import Iterable

from tico._version import __version__
from tico.standalone.cases import Operand, Problem
from tico.standalone.reproducer import Outcome
from tico.standalone.source import one_line

_MOST_USES = 10
_HEADINGS = {
    "host fallback": "tt-export runs this operator on the host, because:",
    "refused call": "In the model, the call failed with:",
    "wrong result": "In the model, the result was wrong:",
}


def ticket_text(problem: Problem, stem: str, device: str, arch: str, outcome: Outcome | None) -> str:
    case = problem.case
    call = [_code([str(case)], "python")] if case.function else ["No ttnn function is known for it. Its operands:"]
    facts = [("Found as", problem.kind), ("Operator category", problem.operator_category)]
    facts += [("Problem category", problem.category), ("Device", f"{device} ({arch})")]
    sections = [
        f"# {problem.operator}: {problem.category}",
        "\n".join(f"- {name}: {fact}" for name, fact in facts),
        "## What happens",
        _HEADINGS[problem.kind],
        _code(problem.reason.splitlines()),
        "## The call",
        *call,
        _table(("Operand", "Shape", "Dtype", "Layout", "Memory", "Values"), map(_row, case.operands)),
        "## Reproduce",
        _code([f"pytest test_{stem}.py", f"tt-export mock pytest test_{stem}.py  # without a card"], "sh"),
        *_outcome(problem, device, outcome),
        "## Where the model has it",
        _code(_uses(problem)),
        "## Versions",
        "\n".join(f"- {name} {version}" for name, version in _versions().items()),
    ]
    return "\n\n".join(sections) + "\n"


def _code(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(map(one_line, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _table(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ("---",) * len(columns), *rows))


def _row(operand: Operand) -> tuple[str, ...]:
    spec = operand.spec
    memory = "sharded in L1, as in the test" if operand.sharding else spec.memory.name.replace("PICKED", "DRAM")
    values = f"{'random' if operand.data is None else 'from the model'}, {operand.low:.6g} to {operand.high:.6g}"
    return operand.name, str(list(spec.shape)), spec.dtype.name.lower(), spec.layout.name, memory, values


def _outcome(problem: Problem, device: str, outcome: Outcome | None) -> list[str]:
    if outcome is None:
        return ["This test has not been run, as no real ttnn was used."]
    if outcome.fails:
        return [f"Run by itself on {device}, it fails with:", _code(outcome.message.splitlines())]
    if outcome.message:
        return [f"It does not fail on {device}: {one_line(outcome.message)}. Run it on a card before you file this."]
    if problem.kind == "host fallback":
        return [f"It passes on {device}, so this may be a gap in tt-export and not in ttnn."]
    return [
        f"It passes on {device}. The problem then depends on what else the device holds, or on the model's own "
        "numbers, which `--with-weights` puts in."
    ]


def _uses(problem: Problem) -> list[str]:
    places = Counter((str(source), source.text, types) for source, types in problem.uses)
    lines = []
    for (place, text, types), times in places.most_common(_MOST_USES):
        lines += [f"{place}  {text}".rstrip() + f"  ({times} times)" * (times > 1), f"    {types}"]
    return lines + [f"and {len(places) - _MOST_USES} more"] * (len(places) > _MOST_USES)


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed as a package"


def _versions() -> dict[str, str]:
    packages = {name: _installed(name) for name in ("ttnn", "torch")}
    system = {"Python": platform.python_version(), platform.system(): platform.machine()}
    return {**packages, "tt-export": __version__, **system}
