"""The ttnn functions that a Program may call.

To add a function, write three things, each in the file named after its family:

1. its declaration, here (`table.declares` explains it);
2. its emulation, in `tico/devices/ttnn/emulator/`;
3. a row in `tests/program/witness/`, which holds both to the mock and to ttnn's golden function.
"""

from tico.program.calls import (
    attention,
    collective,
    conv,
    decoding,
    elementwise,
    indexing,
    matmul,
    movement,
    norm,
    paging,
    reduction,
)
from tico.program.calls.table import (
    FUNCTIONS,
    Function,
    Refused,
    refuse_unless,
    shared_operand,
    written_operand,
)

__all__ = [
    "FUNCTIONS",
    "Function",
    "Refused",
    "attention",
    "collective",
    "conv",
    "decoding",
    "elementwise",
    "indexing",
    "matmul",
    "movement",
    "norm",
    "paging",
    "reduction",
    "refuse_unless",
    "shared_operand",
    "written_operand",
]
