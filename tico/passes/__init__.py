"""Passes that make an ExportedProgram canonical before it is converted."""

from tico.passes.base import PassBase, PassResult, registry

# They register themselves, and run in this order.
# isort: off
from tico.passes.remove_redundant_assertion_nodes import RemoveRedundantAssertionNodes
from tico.passes.remove_nop import RemoveNop
from tico.passes.lower_to_resize_nearest_neighbor import LowerToResizeNearestNeighbor
from tico.passes.lower_to_slice import LowerToSlice
from tico.passes.merge_consecutive_cat import MergeConsecutiveCat
from tico.passes import keep_numbers_in_tensors, compute_under_masks, square_magnitudes, skip_unchosen_experts  # noqa: F401

__all__ = [
    "LowerToResizeNearestNeighbor",
    "LowerToSlice",
    "MergeConsecutiveCat",
    "PassBase",
    "PassResult",
    "RemoveNop",
    "RemoveRedundantAssertionNodes",
    "registry",
]
