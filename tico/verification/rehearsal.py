"""After an export: whether a file that is right on cpu would miss on a chip, at the precision that it opens with."""

import os
import shlex
import warnings
from collections.abc import Callable, Iterator

import torch

from tico.comparison.compare import Tolerance
from tico.comparison.trial import Trial
from tico.errors import TicoError, TicoWarning
from tico.ir import Source
from tico.program import precision
from tico.runtime.circle_model import open_model
from tico.support.arguments import Examples
from tico.verification.golden import Verification
from tico.verification.report import Report

_LARGEST_FILE = 1 << 30
"""The emulator holds its own copy of the weights."""

Passes = Callable[[dict[str, str], Tolerance], bool]
"""Whether the file keeps the bounds with these formats."""


def rehearse(path: str, run: Callable[[], tuple[Report, Passes]]) -> str:
    """Warn if `run` fails on the emulator, with the line and a flag that helps. Otherwise return a line to print."""
    if os.path.getsize(path) > _LARGEST_FILE:
        return "Not run on the emulator, as the file has over 1 GiB. `tt-export verify --device emulator` does that."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TicoWarning)  # opening the file says what runs on the host
            report, passes = run()
            if report.passed:
                return f"On the emulator at {report.precision} it is within the bounds too."
            source = report.divergence.source if report.divergence else Source()
            tried = _wider(precision.formats_for(open_model(path)), source.module)
            remedy = next((formats for formats in tried if passes(formats, report.tolerance)), None)
        message = _missed(report, source, remedy)
    except TicoError as error:
        message = f"The file is right on cpu, but fails on the emulator, and so probably on a chip: {error}"
    warnings.warn(message, TicoWarning, stacklevel=2)
    return ""


def on_the_example(path: str, module: torch.nn.Module, examples: Examples) -> tuple[Report, Passes]:
    verification = Verification(path, {"device": "emulator"})
    report = verification.against_module(module, examples, blame=False)

    def passes(formats: dict[str, str], tolerance: Tolerance) -> bool:
        assert verification.expected
        model, options = verification.model, {"device": "emulator", "precision": formats}
        return Trial(verification.expected, model.main.output_names, "bf16", tolerance, options).passes(model)

    return report, passes


def _wider(formats: dict[str, str], module: str) -> Iterator[dict[str, str]]:
    """Formats to try, the cheapest first."""
    if precision.smallest(formats) not in ("fp32", "bf16"):
        yield {"": "bf16"}
    if module and precision.format_of(module, formats) != "fp32":
        yield {**formats, module: "fp32"}
    if precision.smallest(formats) != "fp32":
        yield {"": "fp32"}


def _missed(report: Report, source: Source, remedy: dict[str, str] | None) -> str:
    lines = [f"At {report.precision}, a chip would not match PyTorch. On the emulator, {report.failures[0]}."]
    if source.file:
        lines.append(f"It goes wrong at {source}: {source.text}")
    if remedy is None:
        lines.append("--precision fp32 does not mend it. `tt-export verify --device emulator` looks for the cause.")
    else:
        words = [f"{module}={name}" if module else name for module, name in remedy.items()]
        flags = " ".join(f"--precision {shlex.quote(word)}" for word in words if word != "bf16" or len(words) == 1)
        lines.append(f"It matches with {flags}. Add that to this command, and the file keeps it.")
    return "\n  ".join(lines)
