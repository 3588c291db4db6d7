"""Products of coordinates and angles. The matrix engine would keep only 10 bits of each factor."""

from __future__ import annotations

import math
from functools import reduce

from tico.ir import Value, ops
from tico.lowering.select.lowerer import Lowerer

_MOST_PRODUCTS = 1 << 22


def product_by_elements(
    tt: Lowerer,
    a: Value,
    b: Value,
    *bias: Value,
    activation: str = "NONE",
    adjoint_lhs: bool = False,
    adjoint_rhs: bool = False,
) -> Value:
    """A sum of outer products. The terms lie on the first axis, which tiles do not pad."""
    g = tt.g
    if tt.node.op is ops.FULLY_CONNECTED:
        a, adjoint_rhs = g.at_rank(a, max(a.rank, 2)), True
    a, b = (g.at_rank(x, max(a.rank, b.rank)) for x in (a, b))
    columns = g.unsqueeze(g.move_axis(a, -2 if adjoint_lhs else -1, 0), -1)
    rows = g.unsqueeze(g.move_axis(b, -1 if adjoint_rhs else -2, 0), -2)
    count = columns.static_shape[0]
    if count * math.prod(tt.result.static_shape) <= _MOST_PRODUCTS:
        total = g.reduce(ops.SUM, g.mul(columns, rows), [0])
    else:
        terms = (g.mul(g.narrow(columns, 0, at, 1), g.narrow(rows, 0, at, 1)) for at in range(count))
        total = reduce(g.add, terms)
    return g.activate(reduce(g.add, bias, total), activation)
