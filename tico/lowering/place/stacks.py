"""The blocks of a product by a stack of matrices, which ttnn takes one after another."""

from __future__ import annotations

import math
from functools import lru_cache

from tico.lowering.place.products import RESERVE, best_blocking, blockings, config_of
from tico.program.calls.table import destination_tiles
from tico.program.cost.products import one_of_a_stack, product_work
from tico.program.cost.rates import PASSES, cycles_of
from tico.program.specs import Spec, TtnnObject
from tico.program.target import Target


def _changed(config: TtnnObject, **changes: object) -> TtnnObject:
    return config(**{**dict(config.kwargs), "fuse_batch": False, **changes})


def dense_config(a: Spec, b: Spec, compute: TtnnObject, target: Target) -> TtnnObject | None:
    product = one_of_a_stack(a, b, PASSES[compute.option("math_fidelity").name])
    best = best_blocking(product, destination_tiles(compute), RESERVE, target)
    return best and _changed(config_of(*best, None, target))


@lru_cache(1024)
def sparse_config(a: Spec, b: Spec, compute: TtnnObject, target: Target) -> TtnnObject | None:
    """Each core takes all rows and some columns, in one block. The cores that have work must fill a rectangle."""
    product = one_of_a_stack(a, b, PASSES[compute.option("math_fidelity").name])
    (down, across), (rows, _, columns) = target.grid, product.sizes
    rectangles = {x * y: (x, y) for x in range(1, across + 1) for y in range(1, down + 1)}
    choices = [
        (blocking, cores)
        for cores in rectangles
        for blocking in blockings(product, (1, cores), destination_tiles(compute), RESERVE)
        if blocking.weight_reads == blocking.input_reads == 1
        and (blocking.height, math.ceil(columns / blocking.width)) == (rows, cores)
    ]
    if not choices:
        return None
    blocking, cores = min(choices, key=lambda choice: cycles_of(product_work(product, choice[0], target)))
    return _changed(config_of(blocking, (1, cores), None, target), compute_with_storage_grid_size=rectangles[cores])
