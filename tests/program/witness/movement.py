import torch
import torch.nn.functional as F

from tests.program.witness.rows import T, row
from tico.program.specs import BFLOAT8_B, BFLOAT16, DRAM, FLOAT32, INT32, L1, ROW_MAJOR, TILE, UINT32


def same(x, *_):
    return x


def sliced(x, starts, ends, steps=None):
    for axis, (start, end, step) in enumerate(zip(starts, ends, steps or [1] * x.ndim)):
        x = x.index_select(axis, torch.arange(start, end, step))
    return x


def rows_in(dtype, layout):
    def t(*shape):
        return T(shape, dtype, layout, low=-(2**25), high=2**25)

    yield row("to_layout", t(2, 5, 40), TILE, reference=same)
    yield row("to_layout", t(2, 5, 40), ROW_MAJOR, reference=same)
    yield row("clone", t(5, 7), reference=same)
    yield row("copy", t(5, 7), t(5, 7), reference=same)
    for before, after in [((2, 6, 40), (12, 40)), ((2, 32, 8), (64, 8)), ((6, 40), (3, 5, 16)), ((1, 7), (7,))]:
        yield row("reshape", t(*before), after)
    yield row("reshape", t(1, 1), ())
    yield row("reshape", t(), (1,))
    yield row("reshape", t(4, 6), (1, 2, 1, 2, 3, 2, 1))
    for shape, dims in [((5, 40), (1, 0)), ((2, 3, 5, 7), (0, 2, 3, 1)), ((1, 3, 5, 7), (1, 0, 2, 3))]:
        yield row("permute", t(*shape), dims)
    yield row("permute", t(1, 1, 7), (2, 0, 1))
    yield row("permute", t(2, 3, 2, 3, 2, 4), (5, 1, 3, 0, 4, 2))
    for dim in range(3):
        yield row("concat", [t(2, 5, 7), t(2, 5, 7), t(2, 5, 7)], dim)
    yield row("concat", [t(5), t(3)], 0)
    yield row("concat", [t(2, 2, 2, 2, 3), t(2, 2, 2, 2, 4)], 4)
    yield row("slice", t(3, 40, 40), [1, 3, 5], [2, 38, 9], reference=sliced)
    yield row("slice", t(3, 40, 40), [0, 0, 0], [3, 38, 39], reference=sliced)
    yield row("slice", t(9, 9), [0, 1], [9, 9], [2, 3], reference=sliced)
    yield row("slice", t(9), [2], [7], reference=sliced)
    yield row("slice", t(2, 3, 2, 3, 4), [1, 0, 0, 1, 0], [2, 3, 2, 3, 3], reference=sliced)
    yield row("slice", t(4, 4), [0, 0], [4, 4], reference=sliced)
    yield row("pad", t(2, 5, 7), [(0, 0), (0, 2), (0, 3)], 0 if (dtype, layout) == (FLOAT32, ROW_MAJOR) else 3)
    yield row("pad", t(2, 5, 7), [(0, 1), (0, 40), (0, 30)], 0)
    yield row("pad", t(7), [(0, 2)], 0)
    yield row("repeat", t(2, 5, 7), [2, 3, 2])
    yield row("repeat", t(7), [3])
    yield row("expand", t(1, 5, 1), [3, 5, 7], reference=lambda x, shape: x.expand(shape))
    yield row("expand", t(2, 1, 2, 1, 3), [2, 3, 2, 4, 3], reference=lambda x, shape: x.expand(shape))


def index(shape, size, layout=TILE, dtype=UINT32):
    return T(shape, dtype, layout, low=0, high=size - 1)


def embedded(indices, table, **_):
    return F.embedding(indices, table)


ROWS = [
    *(made for dtype in (BFLOAT16, FLOAT32, INT32) for layout in (TILE, ROW_MAJOR) for made in rows_in(dtype, layout)),
    row("to_layout", T((5, 40), BFLOAT8_B), ROW_MAJOR, reference=same),
    row("to_layout", index((2, 5), 99), ROW_MAJOR, reference=same),
    row("to_memory_config", T((5, 40)), L1, reference=same),
    row("to_memory_config", T((5, 40)), DRAM, reference=same),
    row("fill_implicit_tile_padding", T((2, 5, 40)), 1.0, reference=same),
    row("pad", T((2, 3, 5, 7), layout=ROW_MAJOR), [(1, 0), (1, 2), (2, 2), (3, 1)], -1.5),
    row("embedding", index((2, 5), 10, ROW_MAJOR), T((10, 7), layout=ROW_MAJOR), reference=embedded),
    row("embedding", index((32,), 10, ROW_MAJOR), T((10, 64), layout=ROW_MAJOR), layout=TILE, reference=embedded),
    row("embedding", index((1, 5), 10, ROW_MAJOR), T((10, 7), layout=ROW_MAJOR), layout=TILE, reference=embedded),
    *(
        row("gather", T(shape, dtype), dim, index(picked, shape[dim]), reference=torch.gather)
        for dtype in (BFLOAT16, FLOAT32, INT32)
        for shape, dim, picked in [((3, 40), 1, (3, 5)), ((6, 2, 7), 0, (4, 2, 7)), ((1, 9), 1, (1, 20))]
    ),
    *(
        row(
            "scatter_add",
            T((3, 4), dtype, ROW_MAJOR),
            -1,
            index((3, 9), 4, ROW_MAJOR),
            T((3, 9), dtype, ROW_MAJOR),
            reference=torch.scatter_add,
        )
        for dtype in (BFLOAT16, FLOAT32, INT32)
    ),
]
