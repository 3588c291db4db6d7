"""From the whole model's Graph to the one Program that all chips run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tico.ir import Data, Graph, rewrite
from tico.lowering.fusion.control import flatten_control
from tico.lowering.mesh.data_parallel import Batch, split_batch
from tico.lowering.mesh.parts import shards_of
from tico.lowering.mesh.tensor_parallel import split_weights
from tico.lowering.pipeline import lower
from tico.lowering.select.refusals import Refusals
from tico.program.settings import Settings
from tico.program.steps import HostTensor, Program, Weight
from tico.rewrites.constants.folding import fold_lazily
from tico.rewrites.patterns.fixed_gather import drop_gather_in_order
from tico.rewrites.patterns.linear import matmul_to_linear
from tico.support.gc_tuning import few_collections


@dataclass
class MeshProgram:
    program: Program
    batch: Batch | None = None
    split_weights: list[Weight] = field(default_factory=list)
    """Those of the Program's weights that differ from chip to chip. Their recipes give Shards."""
    widths: dict[int, int] = field(default_factory=dict)
    """For each result of which the chips have some columns each, by its place, the whole width."""


@few_collections()
def lower_for_mesh(
    graph: Graph, settings: Settings, state: Mapping[str, Data] | None = None, refusals: Refusals | None = None
) -> MeshProgram:
    """As `lower`, for any number of chips."""
    chips = settings.chips
    if chips == 1:
        return MeshProgram(lower(graph, settings, state, refusals))
    flatten_control(graph)
    rewrite(graph, [fold_lazily, matmul_to_linear, drop_gather_in_order])
    if settings.parallel == "data":
        local, batch = split_batch(graph, chips)
        return MeshProgram(lower(local, settings, state, refusals), batch)
    state, widths = split_weights(graph, state or {}, settings.target)
    program = lower(graph, settings, state, refusals)
    split = [weight for weight in program.weights if _differs_by_chip(weight.make)]
    for weight in split:
        weight.make = partial(shards_of, weight.make, chips)
    for x in (x for step in program.host_steps for x in step.operands):
        if isinstance(x, HostTensor) and _differs_by_chip(x.constant):
            x.constant = partial(shards_of, x.constant, chips)
    return MeshProgram(program, None, split, widths)


def _differs_by_chip(recipe: Any) -> bool:
    data = getattr(recipe, "__self__", None)
    return isinstance(data, Data) and data.differs_by_chip
