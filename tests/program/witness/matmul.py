import torch
import torch.nn.functional as F

from tests.program.witness.rows import T, row
from tico.lowering.place.stacks import sparse_config
from tico.program.specs import BFLOAT4_B, BFLOAT8_B, CORE_GRID, FLOAT32, ROW_MAJOR, UINT16, compute_config, unary
from tico.program.target import SMALLEST

CONFIG = {"compute_kernel_config": compute_config("HiFi3")}


def sparse(a, dtype=BFLOAT8_B, **options):
    b = T((1, 4, a.shape[-1], 80), dtype)
    config = sparse_config(a.spec, b.spec, *CONFIG.values(), SMALLEST)
    return row(
        "sparse_matmul", a, b, sparsity=Mask((1, 1, 1, 4), layout=ROW_MAJOR), program_config=config, **options, **CONFIG
    )


class Mask(T):
    def sample(self, generator):
        return torch.tensor([2.0, 0, 0, 1]).view(self.shape)


LISTED = T((1, 3), UINT16, ROW_MAJOR, low=0, high=3)

ROWS = [
    sparse(T((1, 1, 5, 40))),
    sparse(T((1, 4, 40, 64)), BFLOAT4_B, is_input_a_sparse=True),
    sparse(T((1, 1, 5, 40)), indices=LISTED),
    sparse(T((1, 3, 5, 64), FLOAT32), FLOAT32, indices=LISTED, is_input_a_sparse=True),
    row("matmul", T((5, 40)), T((40, 7)), **CONFIG),
    row("matmul", T((2, 3, 5, 40)), T((2, 3, 7, 40)), transpose_b=True, **CONFIG),
    row("matmul", T((2, 40, 5), FLOAT32), T((1, 40, 7), FLOAT32), transpose_a=True, **CONFIG),
    row("linear", T((2, 5, 40)), T((40, 7), BFLOAT8_B), bias=T((7,)), core_grid=CORE_GRID, **CONFIG),
    row("linear", T((5, 40)), T((40, 7), BFLOAT4_B), dtype=FLOAT32, **CONFIG),
    row(
        "linear",
        T((5, 40)),
        T((40, 7)),
        bias=T((1, 7)),
        activation=unary("RELU"),
        core_grid=CORE_GRID,
        reference=lambda a, b, bias, **_: F.relu(a @ b + bias),
        **CONFIG,
    ),
]
