"""What each ttnn function means, exactly, as a function of torch tensors. Importing this fills EMULATIONS."""

from tico.devices.ttnn.emulator.meanings import (
    attention,
    conv,
    decoding,
    elementwise,
    matmul,
    movement,
    norm,
    paging,
    reduction,
)

__all__ = ["attention", "conv", "decoding", "elementwise", "matmul", "movement", "norm", "paging", "reduction"]
