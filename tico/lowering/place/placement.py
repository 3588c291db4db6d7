"""The steps of placement, in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from tico.ir import Graph, Source, rewrite
from tico.lowering.place import attention, products
from tico.lowering.place.averages import average_images
from tico.lowering.place.banks import bank_weights
from tico.lowering.place.batches import CONVOLUTIONS, split_batches
from tico.lowering.place.images import images_from_the_host
from tico.lowering.place.narrowing import narrow_hidden_values
from tico.lowering.place.residency import keep_in_l1, steps_beside_shards
from tico.lowering.place.thin_rows import shard_thin_rows
from tico.lowering.place.uploads import reorder_on_the_host
from tico.program.cost.launches import cycles_of_call
from tico.program.steps import Program
from tico.program.target import Target
from tico.rewrites.constants.folding import fold_lazily

_TUNERS = {
    "ttnn.linear": products.tune,
    "ttnn.matmul": products.tune,
    "ttnn.transformer.scaled_dot_product_attention": attention.tune,
}
"""Each gives a call the best config whose buffers fit in so many bytes of a core's L1, if it has one."""


def reshape_images(graph: Graph, select: Callable[[Graph], Program], target: Target) -> bool:
    """The steps that come before calls are selected, which `select` does. Returns whether they changed `graph`."""

    def price(part: Graph) -> dict[Source, float]:
        place(program := select(part), target)
        cycles: dict[Source, float] = defaultdict(float)
        for call in program.calls:
            cycles[call.source] += cycles_of_call(call, target)
        return cycles

    before = list(graph.nodes)
    if any(node.op in CONVOLUTIONS for node in graph.nodes):
        rewrite(graph, [fold_lazily, images_from_the_host(graph), average_images])
        split_batches(graph, price, target)
    return graph.nodes != before


def place(program: Program, target: Target) -> None:
    """`program` has no memory plan yet. One with only small products is left alone: its launches take its time."""
    if not any(map(products.is_worth_tuning, program.calls)):
        return
    reorder_on_the_host(program)
    if is_language_model := any(state.is_paged for state in program.states):
        bank_weights(program, target)
        shard_thin_rows(program, target)
    crowded = steps_beside_shards(program)
    tunable = [call for call in program.calls if call.function in _TUNERS and call not in crowded]
    # A decode step's shards are one row of tiles high, so they leave a call its reserve.
    for call in [call for call in program.calls if call.function in _TUNERS] if is_language_model else tunable:
        _TUNERS[call.function](call, products.RESERVE, target)
    narrow_hidden_values(program)
    room = keep_in_l1(program, crowded, target)
    for call in tunable:
        _TUNERS[call.function](call, room[call], target)
    program.is_placed = True
