"""Weighted sums of neighbours, which is how a file holds an antialiased resize."""

from __future__ import annotations

import numpy as np

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.rewrites.match import either_order, plain

_LARGEST_MATRIX = 1 << 23


@rewrites(ops.SUM)
def windows_to_linear(g: Builder, node: Node) -> Value | None:
    """Make one product of them. Its zeros spread a NaN over the whole axis, so this is for where NaN is lost anyway.

    Before: y = sum(gather(x, [[0, 1], [1, 2]], axis=1) * [[a, b], [c, d]], axes=[1])
    After:  y = linear(x, [[a, c, 0], [0, b, d]])
    """
    product = plain(node.inputs[0], ops.MUL, alone=True)
    for windows, weights in either_order(product) if product else ():
        gather = windows.made_by(ops.GATHER, alone=True)
        if gather is None or not windows.dtype.is_float or windows.shape != node.inputs[0].shape:
            continue
        (x, places), axis = gather.inputs, gather.attrs["axis"]
        if places.data is None or weights.data is None or places.rank != 2 or gather.attrs.get("batch_dims"):
            continue
        old, new = x.static_shape[axis], places.static_shape[1]
        expected = (1,) * axis + places.shape + (1,) * (x.rank - axis - 1)
        is_per_place = (1,) * (windows.rank - weights.rank) + weights.shape == expected
        if not is_per_place or tuple(node.attrs["axes"]) != (axis,) or old * new > _LARGEST_MATRIX:
            continue
        columns, numbers = places.data.array(), weights.data.tensor().double().numpy().reshape(places.static_shape)
        if ((columns >= 0) & (columns < old)).all():
            matrix = np.zeros((new, old))
            np.add.at(matrix, (np.arange(new), columns), numbers)
            rows = g.op(ops.FULLY_CONNECTED, g.move_axis(x, axis, -1), g.constant(matrix, x.dtype))
            return g.reshape(g.move_axis(rows, -1, axis), node.output.shape)
    return None
