"""The most that fits, and the changes that make a model fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tico.generation.settings import GRAIN, PAGE_SIZE
from tico.planning.footprint import Footprint
from tico.planning.workloads import Choice, Workload
from tico.program.precision import FORMATS
from tico.program.target import TARGETS, Target

USUAL_FORMATS = FORMATS[FORMATS.index("bf16") :]
_MOST_TRIES = 8


def first_that_fits(workload: Workload, choices: Sequence[Choice]) -> Choice | None:
    return next(filter(workload.fits, choices), None)


def most_cache_tokens(workload: Workload, choice: Choice) -> int:
    """For all sequences together."""
    footprint = workload.footprint(choice)
    token_bytes = footprint.state / (choice.cache_tokens + PAGE_SIZE)  # one page belongs to no sequence
    grains = int(choice.cache_tokens + max(footprint.spare, 0) / token_bytes) // GRAIN

    def with_cache(grains: int) -> Footprint:
        return workload.footprint(replace(choice, spare_tokens=grains * GRAIN - choice.cache_tokens))

    return max(GRAIN * _most(with_cache, grains), choice.cache_tokens * (footprint.spare >= 0))


def changes_for(workload: Workload, choice: Choice, formats: Sequence[str]) -> list[Choice]:
    """For each option, the nearest value that is enough by itself, the smallest change first. Else some together.

    Another card may have any of `formats`.
    """
    narrower = FORMATS[FORMATS.index(choice.precision) + 1 :]
    cards = sorted((x for x in TARGETS if _memory(x) > _memory(choice.card)), key=_memory)
    precision = first_that_fits(workload, [replace(choice, precision=name) for name in narrower])
    card = first_that_fits(workload, [replace(choice, card=x, precision=name) for x in cards for name in formats])
    counts = list(_smaller(workload, choice))
    loses_much = precision is not None and precision.precision == FORMATS[-1]
    if alone := list(filter(None, [*counts, precision, card] if loses_much else [precision, *counts, card])):
        return alone
    both = [replace(choice, card=x, precision=name) for x in cards for name in narrower]
    together = first_that_fits(workload, both) or next(_smaller(workload, both[-1] if both else choice), None)
    return [together] if together else []


def _memory(card: Target) -> int:
    return card.chips * card.dram_bytes


def _smaller(workload: Workload, choice: Choice) -> Iterator[Choice]:
    grains = math.ceil(choice.tokens / GRAIN)
    if count := _most(lambda n: workload.footprint(replace(choice, sequences=n)), choice.sequences):
        yield replace(choice, sequences=count)
    if count := _most(lambda n: workload.footprint(replace(choice, tokens=min(n * GRAIN, choice.tokens))), grains):
        yield replace(choice, tokens=count * GRAIN)


def _most(footprint_for: Callable[[int], Footprint], count: int) -> int:
    """The largest that fits, up to `count`, or 0. Memory grows about in a line, so this follows secants."""
    before: tuple[int, int] | None = None
    for _ in range(_MOST_TRIES):
        if count < 1 or (footprint := footprint_for(count)).spare >= 0:
            return max(count, 0)
        growing = footprint.state + footprint.activations
        slope = (footprint.spare - before[1]) / (before[0] - count) if before else growing / count
        if slope <= 0:
            break
        before, count = (count, footprint.spare), math.floor(count + footprint.spare / slope)
    return 0
