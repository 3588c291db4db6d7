"""How far one tensor is from the expected one, and whether that is close enough."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tico.runtime.inputs import describe


@dataclass(frozen=True)
class Tolerance:
    """An output passes if it keeps all three bounds. Integers and booleans have to be equal."""

    max_error: float
    """The largest absolute error, as a share of the largest expected magnitude."""
    rel_l2: float
    """The norm of the error, as a share of the norm of the expected tensor."""
    min_pcc: float
    """Pearson's correlation. It is blind to scale and offset, so it never decides alone."""


TOLERANCES = {
    "exact": Tolerance(max_error=1e-4, rel_l2=1e-4, min_pcc=0.9999),
    "fp32": Tolerance(max_error=2e-2, rel_l2=1e-2, min_pcc=0.999),
    "bf16": Tolerance(max_error=0.25, rel_l2=0.1, min_pcc=0.99),
    "bfp8": Tolerance(max_error=0.35, rel_l2=0.15, min_pcc=0.98),
    "bfp4": Tolerance(max_error=0.7, rel_l2=0.45, min_pcc=0.9),
}
"""`exact` is for float32 on cpu; the rest go by precision, and `bf16` also serves half floats on cpu."""

_NOISE = 1e-7
"""Below this, an expected tensor counts as all zeros, and errors are absolute."""


@dataclass(frozen=True)
class Comparison:
    name: str
    type: str
    failure: str = ""
    """Why it fails; empty if it passes."""
    max_abs_error: float = float("nan")
    max_rel_error: float = float("nan")
    """`max_abs_error` over the largest expected magnitude."""
    rel_l2: float = float("nan")
    pcc: float = float("nan")

    @property
    def passed(self) -> bool:
        return not self.failure


def _correlation(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> float:
    a, b = actual - actual.mean(), expected - expected.mean()
    # Where the expected values hardly differ, their correlation is that of rounding noise. The error bounds decide.
    if expected.numel() < 3 or b.norm() <= min(tolerance.rel_l2, 0.02) * expected.norm():
        return 1.0
    return float(a @ b / (a.norm() * b.norm())) if a.any() else 0.0


def compare(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Comparison:
    result = Comparison(name, describe(expected))
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return replace(result, failure=f"it is {describe(actual)}")
    a, b = actual.double().flatten(), expected.double().flatten()
    finite = b.isfinite()
    if not torch.equal(a.isfinite(), finite) or not torch.equal(a[~finite].nan_to_num(), b[~finite].nan_to_num()):
        return replace(result, failure="it has NaN or inf in other places than PyTorch")
    if not finite.all():
        a, b = a[finite], b[finite]
    if not b.numel():
        return replace(result, max_abs_error=0.0, max_rel_error=0.0, rel_l2=0.0, pcc=1.0)

    error, largest = a - b, float(b.abs().max())
    worst = float(error.abs().max())
    result = replace(
        result,
        max_abs_error=worst,
        max_rel_error=worst / largest if largest > _NOISE else worst,
        rel_l2=float(error.norm() / (b.norm() if largest > _NOISE else b.numel() ** 0.5)),
        pcc=_correlation(a, b, tolerance),
    )
    if not expected.is_floating_point():
        wrong = int((actual != expected).sum())
        return replace(result, failure=f"{wrong} of {b.numel()} values differ" if wrong else "")
    faults = {
        f"its largest error is above {tolerance.max_error:g}": result.max_rel_error > tolerance.max_error,
        f"its relative L2 error is above {tolerance.rel_l2:g}": result.rel_l2 > tolerance.rel_l2,
        f"its PCC is below {tolerance.min_pcc:g}": result.pcc < tolerance.min_pcc,
    }
    return replace(result, failure="; ".join(fault for fault, found in faults.items() if found))
