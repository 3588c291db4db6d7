"""A seeded slice of the conformance run. The whole run is `python -m tests.conformance`."""

import math
import random
import re
from pathlib import Path

import pytest
import torch

from tests.conformance.compare import difference
from tests.conformance.run import run_entry
from tests.conformance.samples import entries

PAGE = Path(__file__).parents[2] / "docs/conformance.md"
PASSING = re.findall(r"`([^`]+)`", PAGE.read_text().partition("## Passed")[2])
MOST_SAMPLES = 40


@pytest.mark.parametrize("name", random.Random(0).sample(PASSING, 40))
def test_an_entry_that_the_page_lists_as_passing_passes(name):
    if name not in entries():
        pytest.skip(f"torch {torch.__version__} has no such entry")
    outcome = run_entry(entries()[name], most=MOST_SAMPLES)
    assert (outcome.faults, outcome.refusals, outcome.passed) == ([], [], outcome.samples)
    assert outcome.passed


def test_a_refusal_has_a_reason():
    outcome = run_entry(entries()["bincount"], most=2)
    assert outcome.status == "refused"
    assert "depends on the values in a tensor" in outcome.refusals[0]


@pytest.mark.parametrize("got", [[1.001, math.inf], [1.0, 3e38], [1.0, math.nan], [[1.0, math.inf]]])
def test_the_comparison_sees_a_wrong_value(got):
    assert difference(torch.tensor(got), torch.tensor([1.0, math.inf]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked_select", "nonzero"])
def test_a_selection_passes(name):
    """Their samples have a mask that is larger than its tensor, and a result without columns."""
    assert run_entry(entries()[name]).status == "passed"
