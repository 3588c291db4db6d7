"""The average over each image of a batch, without leaving L1.

    Before: y = mean(x, axes=(1, 2))
    After:  y = average_images(x)

A convolution leaves its images flattened, one after another. Unless they are whole tiles, they have to be taken apart.
"""

from __future__ import annotations

import math

from tico.ir import Builder, Node, Type, Value, ops, rewrites
from tico.ir.ops.declare import fused
from tico.program.specs import TILE_SIZE


@fused()
def AVERAGE_IMAGES(x: Value) -> Type:
    """From [N, H, W, C] to [N, C]."""
    return Type((x.shape[0], x.shape[3]), x.dtype)


@rewrites(ops.MEAN, ops.AVERAGE_POOL_2D)
def average_images(g: Builder, node: Node) -> Value | None:
    (x,), attrs = node.inputs, node.attrs
    if x.rank != 4 or x.shape[0] == 1 or not x.dtype.is_float or node.source.needs_float32:
        return None
    pixels = math.prod(x.static_shape[1:3])
    if node.op is ops.MEAN:
        is_global = tuple(attrs["axes"]) == (1, 2)
    else:
        is_global = tuple(attrs["kernel"]) == x.shape[1:3] and not any(map(any, attrs["padding"]))
    is_ragged = pixels > TILE_SIZE and pixels % TILE_SIZE != 0
    return g.reshape(g.op(AVERAGE_IMAGES, x), node.output.shape) if is_global and is_ragged else None
