"""The stages of lowering, in order."""

from __future__ import annotations

from collections.abc import Mapping

from tico.ir import Data, Graph
from tico.lowering import rules  # noqa: F401 (importing them fills the table)
from tico.lowering.fusion import fuse
from tico.lowering.place import place
from tico.lowering.plan.guard import guard_of
from tico.lowering.plan.hidden_rows import hidden_rows_of
from tico.lowering.plan.memory import plan_memory
from tico.lowering.plan.schedule import drop_unused, move_transfers_to_the_ends
from tico.lowering.select.driver import Driver
from tico.lowering.select.formats import Formats
from tico.lowering.select.overrides import Overrides
from tico.lowering.select.refusals import Refusals
from tico.program.settings import Settings
from tico.program.steps import Program
from tico.program.verifier import verify_program
from tico.support.gc_tuning import few_collections


@few_collections()
def lower(
    graph: Graph, settings: Settings, state: Mapping[str, Data] | None = None, refusals: Refusals | None = None
) -> Program:
    """The Program that runs `graph`, which has concrete shapes and is rewritten on the way.

    `state` is the model's, and gives each state its first value. What ttnn cannot run becomes a host step with a
    reason, which the session may then refuse. So does what is among `refusals`.
    """
    overrides = Overrides(graph, settings.formats) if settings.overrides else None
    hidden_rows = hidden_rows_of(graph)
    fuse(graph, settings.precision)
    formats = Formats(graph, settings.precision, settings.target, overrides, settings.float32_state)
    program = Driver(formats, settings.target, refusals or Refusals()).run(graph, state or {})
    program.guard = guard_of(graph, program)
    program.guard.hidden_rows = hidden_rows
    move_transfers_to_the_ends(program)
    drop_unused(program)
    if settings.optimize:
        place(program, settings.target)
    plan_memory(program)
    verify_program(program)
    return program
