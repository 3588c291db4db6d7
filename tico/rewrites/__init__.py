"""Rewrites that leave a clean Graph, one a file. None changes what the Graph computes, but for float rounding."""

from collections.abc import Collection

from tico.ir import Graph, Rewrite, rewrite
from tico.rewrites.constants.fold_constants import fold_constants
from tico.rewrites.constants.fold_scale_and_shift import fold_scale_and_shift
from tico.rewrites.constants.keep_quantized import keep_quantized
from tico.rewrites.control import drop_passed_check, narrow_control, take_known_branch
from tico.rewrites.fuse_activations import fuse_activations
from tico.rewrites.movement.absorb_transposes import absorb_transposes
from tico.rewrites.movement.gather_to_slice import gather_to_slice
from tico.rewrites.movement.merge_movement import merge_movement
from tico.rewrites.movement.sink_broadcasts import sink_broadcasts
from tico.rewrites.movement.sink_reshapes import sink_reshapes
from tico.rewrites.movement.sink_transposes import sink_transposes
from tico.rewrites.patterns.gathered_experts import multiply_experts_in_place
from tico.rewrites.remove_empty import remove_empty
from tico.rewrites.remove_identities import remove_identities
from tico.rewrites.share_subexpressions import share_subexpressions

REWRITES: list[Rewrite] = [
    remove_empty,
    remove_identities,
    keep_quantized,
    fold_constants,
    take_known_branch,
    narrow_control,
    drop_passed_check,
    gather_to_slice,
    merge_movement,
    sink_broadcasts,
    absorb_transposes,
    multiply_experts_in_place,
    sink_transposes,
    sink_reshapes,
    fold_scale_and_shift,
    fuse_activations,
    share_subexpressions,
]


def simplify(graph: Graph, disable: Collection[str] = ()) -> None:
    """Apply every rewrite whose name is not in `disable`, in place, until none matches."""
    rewrite(graph, [rule for rule in REWRITES if rule.name not in disable])
    for node in graph.nodes:
        for nested in node.graphs:
            simplify(nested, disable)
