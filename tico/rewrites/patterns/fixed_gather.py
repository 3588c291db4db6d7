"""Indexing by constants that picks every element in order, as Hugging Face's attention masks do."""

from __future__ import annotations

import math

import numpy as np

from tico.ir import Builder, Node, Value, ops, rewrites


@rewrites(ops.GATHER_ND)
def drop_gather_in_order(g: Builder, node: Node) -> Value | None:
    """Replace a gather of every element in order with a reshape.

    Before: y = mask[arange(B)[:, None, None, None], arange(S)]
    After:  y = reshape(mask, [B, 1, 1, S])
    """
    x, indices = node.inputs
    if indices.data is None or x.numel != node.output.numel or x.numel == 0:
        return None
    leading = x.static_shape[: indices.static_shape[-1]]
    in_order = np.stack(np.unravel_index(np.arange(math.prod(leading)), leading), -1)
    is_same = np.array_equal(indices.data.array().reshape(-1, len(leading)), in_order)
    return g.reshape(x, node.output.shape) if is_same else None
