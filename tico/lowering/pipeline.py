"""The stages of lowering, in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tico.ir import Data, Graph
from tico.lowering import rules  # noqa: F401 (importing them fills the table)
from tico.lowering.driver import Driver
from tico.lowering.formats import Formats
from tico.lowering.fusion import fuse
from tico.lowering.guard import guard_of
from tico.lowering.memory import plan_memory
from tico.lowering.overrides import Overrides
from tico.lowering.program import Program
from tico.lowering.schedule import drop_unused, move_transfers_to_the_ends
from tico.lowering.verifier import verify_program
from tico.support.gc_tuning import few_collections

if TYPE_CHECKING:
    from tico.runtime.backend import Options


@few_collections()
def lower(graph: Graph, options: Options, state: Mapping[str, Data] | None = None) -> Program:
    """The Program that runs `graph`, which has concrete shapes and is rewritten on the way.

    `state` is the model's, and gives each state its first value. What ttnn cannot run becomes a host step with a
    reason, whatever `options.fallback` says.
    """
    arch = options.arch or "wormhole"
    overrides = Overrides(graph, options.formats) if options.overrides else None
    fuse(graph, options.precision)
    program = Driver(Formats(graph, options.precision, arch, overrides), arch).run(graph, state or {})
    program.guard = guard_of(graph, {step.node for step in program.host_steps})
    move_transfers_to_the_ends(program)
    drop_unused(program)
    plan_memory(program)
    verify_program(program)
    return program
