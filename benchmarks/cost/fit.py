"""Fitting the rates to timed launches, by damped least squares on the logarithm of time."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.cost.rows import Timed
from tico.program.cost.rates import FITTED, OVERLAP, RATES, SERIAL

NAMES = list(RATES)
SHIPPED = np.array([RATES[name].cycles for name in NAMES], dtype=float)
_START = {"launch": 1000, "byte": 0.03, "page": 300, "tile": 300, "block": 1000, "row of tiles": 1000}
"""Round guesses by unit, and 1 for the rest. A rate that no row needs stays there, so nothing leaks into a fit."""
_RESOURCES = sorted({rate.resource for rate in RATES.values()})
_MEMBERS = np.array([[RATES[name].resource == resource for resource in _RESOURCES] for name in NAMES], dtype=float)
_IS_SERIAL = np.array([resource in SERIAL for resource in _RESOURCES])
_IS_FREE = np.array([name in FITTED for name in NAMES])
_PULL, _OUTLIER, _STEPS = 0.05, 0.15, 60


def _units(rows: Sequence[Timed]) -> np.ndarray:
    """For each row and rate, the seconds that a cycle of that rate adds."""
    return np.array([[row.work.get(name, 0) / row.hertz for name in NAMES] for row in rows])


def _seconds(units: np.ndarray, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`rates.cycles_of` for all rows at once, and its derivative by the logarithm of each rate."""
    parts = units * rates
    resources = parts @ _MEMBERS
    overlapped = np.linalg.norm(resources[:, ~_IS_SERIAL], ord=OVERLAP, axis=1, keepdims=True)
    slopes = np.where(_IS_SERIAL, 1, (resources / np.maximum(overlapped, 1e-30)) ** (OVERLAP - 1))
    return resources[:, _IS_SERIAL].sum(1) + overlapped[:, 0], parts * (slopes @ _MEMBERS.T)


def predicted(rows: Sequence[Timed], rates: np.ndarray) -> np.ndarray:
    return _seconds(_units(rows), rates)[0]


def fitted(rows: Sequence[Timed]) -> np.ndarray:
    """A family of a source weighs as the square root of its rows, so that a sweep cannot drown the rest."""
    units, measured = _units(rows), np.log([row.seconds for row in rows])
    counts = Counter((row.source, row.family) for row in rows)
    alike = np.array([counts[row.source, row.family] for row in rows])
    weights = np.minimum(alike, 100) ** 0.5 / alike
    start = np.log(np.where(_IS_FREE, [_START.get(RATES[name].unit, 1) for name in NAMES], SHIPPED))
    logs = start.copy()
    for _ in range(_STEPS):
        seconds, derivatives = _seconds(units, np.exp(logs))
        errors, slopes = np.log(seconds) - measured, (derivatives / seconds[:, None])[:, _IS_FREE]
        weighted = slopes.T * (weights / np.hypot(errors, _OUTLIER))  # beyond _OUTLIER an error counts linearly
        curvature = weighted @ slopes + (_PULL + 1) * np.eye(len(weighted))
        logs[_IS_FREE] -= np.linalg.solve(curvature, weighted @ errors + _PULL * (logs - start)[_IS_FREE])
    return np.exp(logs)


def left_out(rows: Sequence[Timed]) -> np.ndarray:
    """The seconds of each row, by rates that were fitted without its source."""
    seconds, sources = np.zeros(len(rows)), np.array([row.source for row in rows])
    for source in dict.fromkeys(sources):
        rates = fitted([row for row in rows if row.source != source])
        seconds[sources == source] = predicted([row for row in rows if row.source == source], rates)
    return seconds
