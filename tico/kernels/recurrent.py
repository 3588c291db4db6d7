"""The kernel of a recurrence."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.ir import ops
from tico.ir.ops.recurrent import directions_of
from tico.kernels.registry import kernel


def _lstm(x: Tensor, share: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    enter, forget, candidate, leave = share.add_(x).chunk(4, -1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru(x: Tensor, share: Tensor, hidden: Tensor) -> list[Tensor]:
    xs, shares = x.chunk(3, -1), share.chunk(3, -1)
    candidate = (xs[2] + (xs[0] + shares[0]).sigmoid() * shares[2]).tanh()
    return [(hidden - candidate) * (xs[1] + shares[1]).sigmoid() + candidate]


_CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, share, hidden: [share.add_(x).tanh_()],
    "rnn_relu": lambda x, share, hidden: [share.add_(x).relu_()],
}


@kernel(ops.RECURRENT)
def recurrent(*operands: Tensor, cell: str, bidirectional: bool) -> tuple[Tensor, ...]:
    results: list[Tensor] = []
    for order, way in zip((1, -1), directions_of(operands, bidirectional)):
        state, outputs = [x[0] for x in way.state], []
        for x in way.x.unbind()[::order]:
            state = _CELLS[cell](x, F.linear(state[0], way.weight, way.bias), *state)
            if way.projection is not None:
                state[0] = F.linear(state[0], way.projection)
            outputs.append(state[0])
        results += [torch.stack(outputs[::order]), *(x[None] for x in state)]
    return tuple(results)
