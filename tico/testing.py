"""For a user's own tests."""

from collections.abc import Mapping
from typing import Any

import torch

from tico.comparison.compare import Tolerance
from tico.export.convert import convert
from tico.program.precision import DEFAULT, Precision
from tico.verification.golden import verify
from tico.verification.report import Report

__all__ = ["assert_matches"]


def assert_matches(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    device: str = "cpu",
    *,
    precision: Precision = DEFAULT,
    arch: str | None = None,
    tolerance: Tolerance | None = None,
    dynamic_shapes: Any = None,
) -> Report:
    """Export `module`, run the file on `device`, and raise an AssertionError with the diagnosis unless they agree."""
    __tracebackhide__ = True  # pytest shows the caller's line
    model = convert(module, args, kwargs, dynamic_shapes)
    report = verify(module, model, args, kwargs, device, precision=precision, arch=arch, tolerance=tolerance)
    if not report.passed:
        raise AssertionError(str(report))
    return report
