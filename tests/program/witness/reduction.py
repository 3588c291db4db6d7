import torch

from tests.program.witness.rows import T, row
from tico.program.specs import BFLOAT16, FLOAT32, INT32, ROW_MAJOR, compute_config

SHAPE = (3, 5, 40)
LARGE = T(SHAPE, INT32, low=-(2**25), high=2**25)
EXACT = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


def reduction_rows(name, dtype):
    cases = [(SHAPE, -1, True), (SHAPE, 1, False), (SHAPE, 0, False), (SHAPE, [1, 2], True), (SHAPE, [0, 1, 2], False)]
    cases += [((7,), 0, False), ((3, 1, 5), 1, True), ((2, 3, 2, 3, 4), [0, 3], False)]
    for shape, dim, keepdim in cases:
        yield row(name, T(shape, dtype), dim=dim, keepdim=keepdim, compute_kernel_config=compute_config())


ROWS = [
    # The golden functions go through float32, but the kernels reduce integers as integers.
    *(row(name, LARGE, dim=dim, reference=exact) for name, exact in EXACT.items() for dim in (0, 2)),
    row("sort", T(SHAPE, FLOAT32), dim=1),
    *(
        made
        for name in ("sum", "mean", "max", "min")
        for dtype in (BFLOAT16, FLOAT32)
        for made in reduction_rows(name, dtype)
    ),
    *(
        row("argmax", T(shape, dtype, ROW_MAJOR), dim=-1, keepdim=keepdim)
        for dtype in (BFLOAT16, FLOAT32, INT32)
        for shape, keepdim in [(SHAPE, False), (SHAPE, True), ((7,), False)]
    ),
    *(
        row("cumsum", T(shape, dtype), dim=dim)
        for dtype in (BFLOAT16, FLOAT32, INT32)
        for shape, dim in [((3, 5, 6), 0), ((3, 5, 6), 2), ((7,), 0)]
    ),
    row("sort", T(SHAPE, distinct=True), dim=-1, descending=True),
    row("sort", T(SHAPE, low=1, high=1.05), dim=-1, descending=True, stable=True),
    row("sort", T((7,), distinct=True), dim=0),
]
