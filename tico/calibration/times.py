"""What each precision saves in each module, by the cost model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tico import lowering
from tico.ir import Data, Graph
from tico.lowering.select.formats import FAST_COMPUTE
from tico.lowering.select.overrides import Owners
from tico.program.cost.launches import cycles_of_call, option
from tico.program.settings import Settings
from tico.program.specs import GELU_FROM_TABLE


@dataclass
class Use:
    """The calls of one module, when the whole model has one precision."""

    seconds: float = 0.0
    is_fast: bool = False
    """Not every layer takes the shortcuts of `fast`."""
    takes_table: bool = False


def uses_by_module(graph: Graph, state: Mapping[str, Data], precision: str) -> dict[str, Use]:
    """A product that fusion has made of several modules' counts for the first of them."""
    graph, settings = graph.copy(), Settings(precision)
    owners = Owners(graph)
    uses: dict[str, Use] = defaultdict(Use)
    for call in lowering.lower(graph, settings, state).calls:
        if call.node is not None:
            modules = owners.of(call.node.inputs[1]) if call.node.inputs[1:] else set()
            use = uses[min(modules, default=call.node.source.module)]
            use.seconds += cycles_of_call(call, settings.target) / settings.target.hertz
            use.is_fast |= FAST_COMPUTE in call.kwargs.values()
            use.takes_table |= GELU_FROM_TABLE in (call.kwargs.get("activation"), option(call, "fused_activation"))
    return uses
