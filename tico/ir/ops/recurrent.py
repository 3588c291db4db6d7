"""The recurrence of an LSTM, a GRU or a plain RNN."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from tico.ir.dtypes import Type
from tico.ir.graph import Value
from tico.ir.ops.declare import common_dtype, composite, expect, same_shape

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
"""For each kind of cell, how many gates lie side by side in its weights, in PyTorch's order."""

T = TypeVar("T")


class Direction(Generic[T]):
    """The operands of one direction, for S steps, a batch of B, and G gates of H units."""

    def __init__(self, x: T, weight: T, bias: T, *others: T) -> None:
        self.x = x
        """[S, B, G * H]: the input's share of each gate, which one product gives for all steps."""
        self.weight, self.bias = weight, bias
        """[G * H, P] and [G * H]: the layer that gives the hidden state's share."""
        self.state = others[:2]
        """The hidden state [1, B, P], and for an LSTM then the cell state [1, B, H]."""
        self.projection = others[2] if len(others) > 2 else None
        """[P, H], which an LSTM may have. Without it P is H."""


def directions_of(operands: Sequence[T], bidirectional: bool) -> list[Direction[T]]:
    each = len(operands) // (1 + bidirectional)
    return [Direction(*operands[first : first + each]) for first in range(0, len(operands), each)]


@composite
def RECURRENT(*operands: Value, cell: str, bidirectional: bool = False) -> list[Type]:
    """The operands are those of each `Direction`, of which a second one goes from the last step to the first.

    Each gives its hidden states [S, B, P], and then its last state.
    """
    counts = (5, 6) if cell == "lstm" else (4,)
    expect(cell in GATES and len(operands) / (1 + bidirectional) in counts, "no such cell takes these operands")
    dtype, (first, *others) = common_dtype(*operands), directions_of(operands, bidirectional)
    expect(dtype.is_float and first.x.rank == 3 and first.weight.rank == 2, "it takes a batch of sequences of floats")
    (steps, batch, _), (width, size) = first.x.shape, first.weight.shape
    expect(
        isinstance(width, int) and isinstance(size, int) and steps != 0, "it takes fixed weights, and a step or more"
    )
    units = width // GATES[cell]
    expect(units * GATES[cell] == width and (first.projection or size == units), "the weight does not fit")
    shapes = [(steps, batch, width), (width, size), (width,), (1, batch, size), (1, batch, units), (size, units)]
    each = len(operands) // (1 + len(others))
    expect(all(same_shape(x.shape, shapes[at % each]) for at, x in enumerate(operands)), "the shapes do not fit")
    results = [(steps, batch, size), *shapes[3 : 3 + len(first.state)]]
    return [Type(shape, dtype) for shape in results] * (1 + len(others))
