"""From the whole model's Graph to the one Program that all chips run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tico.errors import DeviceError
from tico.ir import Data, Graph, rewrite
from tico.lowering.fusion.control import flatten_control
from tico.lowering.mesh.data_parallel import Batch, split_batch
from tico.lowering.mesh.tensor_parallel import split_weights
from tico.lowering.pipeline import lower
from tico.lowering.select.refusals import Refusals
from tico.program.listing import format_program
from tico.program.per_chip import Shards
from tico.program.settings import Settings
from tico.program.steps import HostTensor, Program, Weight
from tico.rewrites.constants.folding import fold_lazily
from tico.rewrites.patterns.fixed_gather import drop_gather_in_order
from tico.rewrites.patterns.linear import matmul_to_linear


@dataclass
class MeshProgram:
    program: Program
    batch: Batch | None = None
    split_weights: list[Weight] = field(default_factory=list)
    """Those of the Program's weights that differ from chip to chip. Their recipes give Shards."""


def lower_for_mesh(
    graph: Graph, settings: Settings, state: Mapping[str, Data] | None = None, refusals: Refusals | None = None
) -> MeshProgram:
    chips = settings.chips
    flatten_control(graph)
    rewrite(graph, [fold_lazily, matmul_to_linear, drop_gather_in_order])
    if settings.parallel == "data":
        local, batch = split_batch(graph, chips)
        return MeshProgram(lower(local, settings, state, refusals), batch)
    return _merged([lower(split_weights(graph, chip, chips), settings, state, refusals) for chip in range(chips)])


def _merged(programs: list[Program]) -> MeshProgram:
    """Lowering may look at a constant's numbers, so each chip is lowered by itself, and the results must agree."""
    if len(set(map(_all_but_weights, programs))) > 1:
        raise DeviceError(
            "The chips' shares of the weights lead to different calls, and a mesh runs the same on all. "
            'Use parallel="data", or one chip.'
        )
    merged = MeshProgram(programs[0])
    for weights in zip(*(program.weights for program in programs)):
        keys = tuple(weight.key for weight in weights)
        if len(set(keys)) > 1:
            first = weights[0]
            first.key, first.make = keys, partial(_made, [weight.make for weight in weights])
            merged.split_weights.append(first)
    return merged


def _all_but_weights(program: Program) -> Hashable:
    on_host = (x for step in program.steps for x in step.operands if isinstance(x, HostTensor) and x.constant)
    return format_program(program), tuple(
        x.value.data.key for x in on_host if x.value is not None and x.value.data is not None
    )


def _made(recipes: list[Any]) -> Any:
    return Shards([make() for make in recipes])
