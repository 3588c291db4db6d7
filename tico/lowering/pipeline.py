"""The stages of lowering, in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tico.ir import Data, Graph, Source
from tico.lowering import rules  # noqa: F401 (importing them fills the table)
from tico.lowering.fusion import fuse
from tico.lowering.fusion.caches.paging import assumed_multiples, pad_pages
from tico.lowering.fusion.control import flatten_control
from tico.lowering.place import place, reshape_images
from tico.lowering.plan.guard import guard_of
from tico.lowering.plan.hidden_rows import hidden_rows_of
from tico.lowering.plan.memory import plan_memory
from tico.lowering.plan.schedule import drop_unused, move_transfers_to_the_ends
from tico.lowering.select.driver import Driver
from tico.lowering.select.formats import Formats
from tico.lowering.select.nested import Boundary, NestedDriver
from tico.lowering.select.overrides import Overrides
from tico.lowering.select.refusals import Refusals
from tico.program.settings import Settings
from tico.program.steps import Program
from tico.program.verifier import verify_program
from tico.support.gc_tuning import few_collections


@few_collections()
def lower(
    graph: Graph,
    settings: Settings,
    state: Mapping[str, Data] | None = None,
    refusals: Refusals | None = None,
    boundary: Boundary | None = None,
) -> Program:
    """The Program that runs `graph`, which has concrete shapes and is rewritten on the way.

    `state` is the model's, and gives each state its first value. What ttnn cannot run becomes a host step with a
    reason, which the session may then refuse. So does what is among `refusals`. The Graph of a branch or a loop has
    a `boundary`.
    """
    flatten_control(graph)
    overrides = Overrides(graph, settings.formats) if settings.overrides else None
    hidden_rows = hidden_rows_of(graph)
    state = pad_pages(graph, state or {})
    fuse(graph, settings.precision, settings.assumes_alignment)
    target, shares_weights = settings.target, settings.chips > 1 and settings.parallel == "tensor"

    def select(graph: Graph) -> Program:
        formats = Formats(graph, settings.precision, target, overrides, settings.float32_state, not shares_weights)
        arguments = formats, target, refusals or Refusals()
        driver = Driver(*arguments) if boundary is None else NestedDriver(boundary, *arguments)
        driver.tt.lower_nested = partial(_lower_nested, settings, refusals)
        program = driver.run(graph, state)
        program.guard = guard_of(graph, program)
        move_transfers_to_the_ends(program)
        drop_unused(program)
        return program

    may_reshape = settings.optimize and settings.precision != "fp32" and boundary is None
    is_reshaped = may_reshape and reshape_images(graph, select, target)
    program = select(graph)
    program.guard.hidden_rows, program.is_placed = hidden_rows, is_reshaped
    program.guard.multiples = assumed_multiples(graph)
    if settings.optimize:
        place(program, target)
    program.is_placed |= any(nested.is_placed for nested in program.programs())
    plan_memory(program)
    verify_program(program)
    return program


def _lower_nested(
    settings: Settings, refusals: Refusals | None, graph: Graph, boundary: Boundary, source: Source
) -> Program:
    settings = replace(settings, float32_state=boundary.float32_state)
    return lower(boundary.around(graph, source), settings, None, refusals, boundary)
