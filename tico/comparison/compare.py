"""How far one tensor is from the expected one, and whether that is close enough."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from math import nan

import torch
from torch import Tensor

from tico.errors import InputError
from tico.runtime.inputs import describe


@dataclass(frozen=True)
class Tolerance:
    """An output passes if it keeps all three bounds. A bound that is left out follows the precision.

    Integers and booleans have to be equal.
    """

    max_error: float | None = None
    """The largest absolute error, as a share of the largest expected magnitude."""
    rel_l2: float | None = None
    """The norm of the error, as a share of the norm of the expected tensor."""
    min_pcc: float | None = None
    """Pearson's correlation. It is blind to scale and offset, so it never decides alone."""

    def __post_init__(self) -> None:
        for name, bound in given_bounds(self).items():
            low, high = (-1, 1) if name == "min_pcc" else (0, float("inf"))
            if not isinstance(bound, int | float) or not low <= bound <= high:
                raise InputError(f"{name} is {bound!r}. Give a number from {low} to {high}.")


def given_bounds(tolerance: Tolerance) -> dict[str, float]:
    return {name: bound for name, bound in asdict(tolerance).items() if bound is not None}


TOLERANCES = {
    "exact": Tolerance(max_error=1e-4, rel_l2=1e-4, min_pcc=0.9999),
    "float16": Tolerance(max_error=2e-2, rel_l2=1e-2, min_pcc=0.999),
    "fp32": Tolerance(max_error=6e-2, rel_l2=4e-2, min_pcc=0.998),
    "bf16": Tolerance(max_error=0.25, rel_l2=0.1, min_pcc=0.99),
    "bfp8": Tolerance(max_error=0.35, rel_l2=0.15, min_pcc=0.98),
    "fast": Tolerance(max_error=0.5, rel_l2=0.2, min_pcc=0.98),
    "bfp4": Tolerance(max_error=0.7, rel_l2=0.45, min_pcc=0.9),
}
"""From the tightest to the loosest. The first two are for cpu, and the rest go by precision: see docs/debugging.md."""

_ZERO_SCALE = 0.05
"""Stands for the expected magnitude where all that is expected is zeros."""
_MASK = -1e4
"""A value down here, far below all others, marks a masked place."""
_FLAT = 2**-7
"""Values that differ by less than this share may all round to one bfloat16."""
_NOISE_MARGIN = 8


@dataclass(frozen=True)
class Comparison:
    name: str
    type: str
    failure: str = ""
    """Why it fails; empty if it passes."""
    max_abs_error: float = nan
    max_rel_error: float = nan
    """`max_abs_error` over the largest expected magnitude."""
    rel_l2: float = nan
    pcc: float = nan

    @property
    def passed(self) -> bool:
        return not self.failure


def _correlation(actual: Tensor, expected: Tensor, bounds: Mapping[str, float]) -> float:
    if actual.min() == actual.max():
        return 0.0 if expected.max() - expected.min() > _FLAT * expected.abs().max() else 1.0
    a, b = actual - actual.mean(), expected - expected.mean()
    # Where the expected values hardly differ, their correlation is that of rounding noise. The error bounds decide.
    if expected.numel() < 3 or b.norm() <= min(bounds["rel_l2"], 0.02) * expected.norm():
        return 1.0
    return float(a @ b / (a.norm() * b.norm()))


def _masked(expected: Tensor) -> Tensor:
    """Masked places would dwarf every error in the others."""
    low = expected <= 0.99 * _MASK
    if low.any() and not low.all() and 100 * expected[~low].abs().max() < -expected[low].max():
        return low
    return torch.zeros_like(low)


def _measured(result: Comparison, a: Tensor, b: Tensor, bounds: Mapping[str, float]) -> Comparison:
    if not b.numel():
        return replace(result, max_abs_error=0.0, max_rel_error=0.0, rel_l2=0.0, pcc=1.0)
    error = a - b
    worst = float(error.abs().max())
    return replace(
        result,
        max_abs_error=worst,
        max_rel_error=worst / (float(b.abs().max()) or _ZERO_SCALE),
        rel_l2=float(error.norm()) / (float(b.norm()) or _ZERO_SCALE * b.numel() ** 0.5),
        pcc=_correlation(a, b, bounds),
    )


def compare(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance, noise: float = 0.0) -> Comparison:
    """`noise` is how far rounding alone takes PyTorch's own result. An error of that order is no fault."""
    bounds = given_bounds(TOLERANCES["exact"]) | given_bounds(tolerance)
    result = Comparison(name, describe(expected))
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return replace(result, failure=f"it is {describe(actual)}")
    a, b = actual.double().flatten(), expected.double().flatten()
    if not expected.is_floating_point():
        wrong = int((actual != expected).sum())
        return replace(
            _measured(result, a, b, bounds), failure=f"{wrong} of {b.numel()} values differ" if wrong else ""
        )

    finite = b.isfinite()
    if not torch.equal(a.isfinite(), finite) or not torch.equal(a[~finite].nan_to_num(), b[~finite].nan_to_num()):
        return replace(result, failure="it has NaN or inf in other places than PyTorch")
    if not finite.all():
        a, b = a[finite], b[finite]
    if (masked := _masked(b)).any():
        if (a[masked] / b[masked] - 1).abs().max() > bounds["max_error"]:
            return replace(_measured(result, a, b, bounds), failure="it differs where PyTorch's is masked")
        a, b = a[~masked], b[~masked]

    result = _measured(result, a, b, bounds)
    if result.max_abs_error <= _NOISE_MARGIN * noise:
        return result
    faults = {
        f"its largest error is above {bounds['max_error']:g}": result.max_rel_error > bounds["max_error"],
        f"its relative L2 error is above {bounds['rel_l2']:g}": result.rel_l2 > bounds["rel_l2"],
        f"its PCC is below {bounds['min_pcc']:g}": result.pcc < bounds["min_pcc"],
    }
    return replace(result, failure="; ".join(fault for fault, found in faults.items() if found))
