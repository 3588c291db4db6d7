"""The `--html` page: one file, with no script and nothing to fetch."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from tico.ir import Source
from tico.jobs.describe import estimate_text, size_text, time_text
from tico.program.cost.estimate import costliest, estimate
from tico.program.figures import activation_bytes, figures_of
from tico.program.steps import Call, Program, Step
from tico.program.target import Target
from tico.verification.report import LAYER_COLUMNS, OUTPUT_COLUMNS, Report, figure, layer_row, output_row

_STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff; max-width: 1000px; margin: 2em auto;
  padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: 0; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin: 1.8em 0 .3em }
p { margin: .3em 0; color: #566070 } summary { cursor: pointer; color: #566070 }
.verdict { font-size: 1.15em; font-weight: 600; color: #17703a } .failed { color: #b3261e }
pre { background: #fdf3f2; border-left: 3px solid #b3261e; padding: .8em; white-space: pre-wrap;
  overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid #e3e6eb; vertical-align: top }
svg { width: 100% } svg text { font-size: 12px; fill: #566070 } .grid { stroke: #e3e6eb }
polyline { fill: none; stroke-width: 1.5 } .first { stroke: #2463c2 } .second { stroke: #c96a00 }
circle.first, svg text.first { fill: #2463c2; stroke: none }
circle.second, svg text.second { fill: #c96a00; stroke: none }
.mark { stroke: #b3261e; stroke-dasharray: 4 3 } meter { width: 10em }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEFT, _RIGHT, _TOP, _BOTTOM = 75, 985, 28, 215
_LOWEST_POWER = -9


class _Markup(str):
    """HTML that is ready. Any other text is escaped on its way into the page."""


def _tag(name: str, *children: object, **attributes: object) -> _Markup:
    inner = "".join(child if isinstance(child, _Markup) else escape(str(child)) for child in children)
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(v))}"' for key, v in attributes.items())
    return _Markup(f"<{name}{pairs}>{inner}</{name}>")


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> _Markup:
    head = _tag("tr", *(_tag("th", column) for column in columns))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("div", _tag("table", head, *body), class_="scroll")


class _Point(NamedTuple):
    height: float
    """From 0 to 1."""
    tip: str


def _plot(
    series: Mapping[str, Sequence[_Point]], ticks: Mapping[str, float], along: str, mark: int | None = None
) -> _Markup:
    count = max(map(len, series.values()))

    def x(place: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (place + 0.5) / count, 1)

    def y(height: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * height, 1)

    parts = [_tag("text", along, x=_RIGHT, y=_BOTTOM + 36, text_anchor="end")]
    for label, height in ticks.items():
        parts.append(_tag("line", x1=_LEFT, x2=_RIGHT, y1=y(height), y2=y(height), class_="grid"))
        parts.append(_tag("text", label, x=_LEFT - 8, y=y(height) + 4, text_anchor="end"))
    for place in range(0, count, math.ceil(count / 12)):
        parts.append(_tag("text", place, x=x(place), y=_BOTTOM + 18, text_anchor="middle"))
    if mark is not None:
        parts.append(_tag("line", x1=x(mark), x2=x(mark), y1=_TOP, y2=_BOTTOM, class_="mark"))
    for index, (kind, (name, points)) in enumerate(zip(("first", "second"), series.items())):
        parts.append(_tag("text", f"● {name}", x=_LEFT + 130 * index, y=14, class_=kind))
        parts.append(
            _tag("polyline", points=" ".join(f"{x(i)},{y(p.height)}" for i, p in enumerate(points)), class_=kind)
        )
        parts += [
            _tag("circle", _tag("title", point.tip), cx=x(i), cy=y(point.height), r=3 - index, class_=kind)
            for i, point in enumerate(points)
        ]
    return _tag("svg", *parts, viewBox=f"0 0 1000 {_BOTTOM + 42}", role="img", aria_label=" and ".join(series))


def _line(source: Source | None) -> str:
    return f"{source}  {source.text}".strip() if source and source.file else ""


def _errors(report: Report) -> list[_Markup]:
    layers = report.layers
    if not layers:
        return [_tag("p", "No layers were compared.")]
    errors = {"accumulated": [x.accumulated.rel_l2 for x in layers], "isolated": [x.isolated.rel_l2 for x in layers]}
    powers = [math.log10(error) for part in errors.values() for error in part if 0 < error < math.inf] or [-1]
    low = max(math.floor(min(powers)) - 1, _LOWEST_POWER)
    high = max(math.ceil(max(powers)), low + 1)

    def height(error: float) -> float:
        """No error lies at the bottom, and a NaN at the top."""
        return (math.log10(max(error, 10.0**low)) - low) / (high - low) if error < math.inf else 1.0

    tips = [f"{layer.operator} in {layer.source.module or 'the model'}\n{_line(layer.source)}" for layer in layers]
    series = {
        name: [_Point(height(error), f"{name} {figure(error)}: {tip}") for error, tip in zip(part, tips)]
        for name, part in errors.items()
    }
    step = math.ceil((high - low) / 8)
    ticks = {f"{'≤' * (p == low)}1e{p}": (p - low) / (high - low) for p in range(low, high + 1, step)}
    wrong = None if report.passed else next((i for i, layer in enumerate(layers) if layer.is_wrong), None)
    rows = ([*layer_row(i, layer), layer.source.text] for i, layer in enumerate(layers))
    return [
        _tag(
            "p", "Relative L2 error. Isolated is with PyTorch's values as inputs. Point at a dot for its source line."
        ),
        _plot(series, ticks, "layer", wrong),
        _tag("details", _tag("summary", f"All {len(layers)} layers"), _table([*LAYER_COLUMNS, "code"], rows)),
    ]


def _memory(program: Program) -> list[_Markup]:
    held = [(size, step) for size, step in zip(activation_bytes(program), program.steps) if isinstance(step, Call)]
    if not held:
        return [_tag("p", "The Program makes no ttnn call.")]
    peak, at = max(held, key=lambda pair: pair[0])
    points = [_Point(size / (peak or 1), f"{size_text(size)}: {x.function}\n{_line(x.source)}") for size, x in held]
    ticks = {size_text(peak * quarter // 4): quarter / 4 for quarter in range(5)}
    weights = size_text(figures_of(program)["weight_bytes"])
    summary = f"Beside {weights} of weights, the peak is {size_text(peak)}, in {at.function}. {_line(at.source)}"
    return [_tag("p", summary), _plot({"activations": points}, ticks, "ttnn call")]


def _by_module(program: Program, launches: Mapping[Step, int] | None) -> list[_Markup]:
    counts: Mapping[Step, int] = dict.fromkeys(program.all_calls, 1) if launches is None else launches
    modules: dict[str, Counter[str]] = {}
    for step, count in counts.items():
        if count:
            modules.setdefault(step.source.module if step.source else "", Counter())[_line(step.source)] += count
    ranked = sorted(modules.items(), key=lambda item: -item[1].total())
    most = ranked[0][1].total() if ranked else 1
    rows = [
        [
            name or "(the model itself)",
            lines.total(),
            _tag("meter", value=lines.total(), max=most),
            max(lines, key=lines.__getitem__),
        ]
        for name, lines in ranked
    ]
    unit = "calls" if launches is None else "launches"
    how = "A call may launch several: `tt-export check` counts those." if launches is None else "Counted on the mock."
    return [
        _tag("p", f"{sum(counts.values())} ttnn {unit}. {how}"),
        _table(["module", unit, "", "line with the most"], rows),
    ]


def _time(program: Program, target: Target) -> list[_Markup]:
    found = estimate(program, target)
    rows = (
        [
            *(row[key] for key in ("function", "source", "count")),
            time_text(row["seconds"]),
            _tag("meter", value=row["seconds"], max=found["seconds"]),
            row["bound"],
        ]
        for row in costliest(found)
    )
    return [
        _tag("p", f"An estimate, not a measurement: {estimate_text(found)}."),
        _table(["call", "source", "times", "in all", "", "limited by"], rows),
    ]


def _host(program: Program) -> list[_Markup]:
    counts = Counter((step.operator, _line(step.source), step.reason) for step in program.host_steps)
    if not counts:
        return [_tag("p", "None: every operator runs on the device.")]
    return [_table(["operator", "source", "reason", "times"], ([*row, times] for row, times in counts.items()))]


def render(
    title: str,
    verdict: str,
    report: Report,
    target: Target,
    program: Program | None,
    launches: Mapping[Step, int] | None = None,
) -> str:
    """`launches` has the count for each step, where the real ttnn has given one."""
    parts = [_tag("h1", title), _tag("p", verdict, class_="verdict" if report.passed else "verdict failed")]
    if findings := [*report.failures, *([str(report.divergence)] if report.divergence else [])]:
        parts.append(_tag("pre", "\n".join(findings)))
    parts += [_tag("p", note) for note in (report.coverage, *report.notes) if note]
    if report.outputs:
        parts.append(_table(OUTPUT_COLUMNS, map(output_row, report.outputs)))
    sections = {f"Error along the model, on {report.device}": _errors(report)}
    if program is not None:
        sections["Memory along the Program"] = _memory(program)
        sections["Time on a card"] = _time(program, target)
        sections["Launches by module"] = _by_module(program, launches)
        sections["Host operators"] = _host(program)
    parts += [_tag("section", _tag("h2", heading), *content) for heading, content in sections.items()]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">{_tag("title", title)}<style>{_STYLE}</style>'
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>{_tag("body", *parts)}</html>\n'
