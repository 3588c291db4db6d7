from tests.program.witness.rows import T, row
from tico.program.specs import FLOAT32, compute_config

CONFIG = {"compute_kernel_config": compute_config("HiFi3")}
X, ROW = T((2, 5, 40)), T((40,))

ROWS = [
    row("layer_norm", X, epsilon=1e-5, **CONFIG),
    row("layer_norm", X, epsilon=1e-5, weight=ROW, bias=ROW, residual_input_tensor=X, **CONFIG),
    row("layer_norm", T((5, 64)), epsilon=1e-5, weight=T((64,), FLOAT32), **CONFIG),
    row("rms_norm", X, epsilon=1e-6, weight=ROW, **CONFIG),
    row("softmax", X, dim=-1, numeric_stable=True, **CONFIG),
    row("softmax", X, dim=0, numeric_stable=True, **CONFIG),
]
