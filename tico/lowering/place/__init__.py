"""Placement: the pass that keeps activations in L1 and gives calls their blocks, by the cost model.

The Program without it, the plain plan, is always there to fall back to.
"""

from tico.lowering.place.placement import place, reshape_images

__all__ = ["place", "reshape_images"]
