import torch.nn.functional as F

from tests.program.witness.rows import T, row
from tico.program.specs import BFLOAT4_B, BFLOAT8_B, CORE_GRID, FLOAT32, compute_config, unary

CONFIG = {"compute_kernel_config": compute_config("HiFi3")}

ROWS = [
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
