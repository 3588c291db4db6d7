"""A recurrence, unrolled. Its time goes to launches, so a step makes few of them.

Both directions advance together, as a batch of two matrices. Each gate is padded to whole tiles, which makes cutting it
out one launch, and a product applies the activations of its factors. Padded units have no weights, and so stay at 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tico.ir import Builder, DType, Value, ops
from tico.ir.ops.recurrent import GATES, directions_of
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import lowers
from tico.program.calls import refuse_unless
from tico.program.specs import TILE, round_up, unary
from tico.program.steps import DeviceTensor

_SIGMOID, _TANH = [unary("SIGMOID")], [unary("TANH")]
_MOST_JOINED = 32

State = list[DeviceTensor]
"""The hidden state, and for an LSTM then the cell state. Each is [directions, batch, padded units]."""


def _gates(tt: Lowerer, x: DeviceTensor, count: int) -> list[DeviceTensor]:
    size = x.shape[2] // count
    return [tt.slice(x, [0, 0, gate * size], [*x.shape[:2], (gate + 1) * size], [1, 1, 1]) for gate in range(count)]


def _gated(tt: Lowerer, gate: DeviceTensor, x: DeviceTensor, activations: object = None) -> DeviceTensor:
    return tt.multiply(gate, x, input_tensor_a_activations=_SIGMOID, input_tensor_b_activations=activations)


def _lstm(tt: Lowerer, share: DeviceTensor, state: State, x: DeviceTensor) -> State:
    enter, forget, candidate, leave = _gates(tt, tt.add(share, x), 4)
    cell = tt.add(_gated(tt, forget, state[1]), _gated(tt, enter, candidate, _TANH))
    return [_gated(tt, leave, cell, _TANH), cell]


def _gru(tt: Lowerer, share: DeviceTensor, state: State, x: DeviceTensor, beyond_reset: DeviceTensor) -> State:
    reset, update, recalled = _gates(tt, tt.add(share, x), 3)
    candidate = tt.add(_gated(tt, reset, recalled), beyond_reset, activations=_TANH)
    return [tt.add(_gated(tt, update, tt.subtract(state[0], candidate)), candidate)]


_CELLS: dict[str, Callable[..., State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda tt, share, state, x: [tt.add(share, x, activations=_TANH)],
    "rnn_relu": lambda tt, share, state, x: [tt.add(share, x, activations=[unary("RELU")])],
}


def _padded(g: Builder, x: Value, gates: int = 1) -> Value:
    """With each of the gates on the last axis filled up to whole tiles."""
    *outer, width = x.static_shape
    if not (missing := round_up(width // gates) - width // gates):
        return x
    return g.reshape(g.pad(g.reshape(x, (-1, width // gates)), [(0, 0), (0, missing)]), (*outer, -1))


def _picked(g: Builder, rows: Value, places: np.ndarray) -> Value:
    """The rows of a matrix at `places`, in their shape."""
    is_in_order = np.array_equal(places.ravel(), np.arange(rows.static_shape[0]))
    picked = rows if is_in_order else g.gather(rows, g.constant(places.ravel(), DType.INT32), 0)
    return g.reshape(picked, (*places.shape, rows.shape[1]))


def _addends(g: Builder, cell: str, x: Value, bias: Value) -> list[Value]:
    """What a step adds to its product, and in a GRU also the input's share that the reset gate does not scale."""
    if cell != "gru":
        return [g.add(x, bias)]
    start = x.static_shape[1] // 3 * 2
    gated = g.mul(x, g.constant(np.arange(x.static_shape[1]) < start, x.dtype))
    return [g.add(gated, bias), g.narrow(x, 1, start, start // 2)]


@lowers(ops.RECURRENT, layout=TILE)
def recurrent(tt: Lowerer, *operands: Value, cell: str, bidirectional: bool) -> list[Value | DeviceTensor]:
    refuse_unless(tt.formats.tested.isdisjoint(tt.node.outputs), "a fused activation would lose NaN")
    g, ways = tt.g, directions_of(operands, bidirectional)
    (steps, batch, width), count = ways[0].x.static_shape, len(ways)
    weight_format = tt.format(ways[0].weight) if tt.is_wide else tt.formats.of_weight(tt.node)

    def matrices(weights: Sequence[Value], gates: int) -> DeviceTensor:
        padded = (_padded(g, g.transpose(_padded(g, weight), (1, 0)), gates) for weight in weights)
        stacked = g.concat([g.unsqueeze(matrix, 0) for matrix in padded], 0)
        return tt.tiles(stacked, dtype=None if stacked.data is None else weight_format)

    # For each step, direction and sequence, its row among those of all directions.
    rows = np.arange(count * steps * batch).reshape(count, steps, batch)
    rows[1:] = rows[1:, ::-1].copy()
    addends = zip(*(_addends(g, cell, g.reshape(way.x, (-1, width)), way.bias) for way in ways))
    schedule = rows.transpose(1, 0, 2).reshape(-1, batch)
    inputs = [
        tt.tiles(_picked(g, _padded(g, g.concat(parts, 0), gates), schedule))
        for parts, gates in zip(addends, (GATES[cell], 1))
    ]
    weight = matrices([way.weight for way in ways], GATES[cell])
    projection = ways[0].projection and matrices([way.projection for way in ways if way.projection], 1)
    state = [tt.tiles(_padded(g, g.concat(parts, 0))) for parts in zip(*(way.state for way in ways))]
    product = partial(tt.matmul, compute_kernel_config=tt.formats.compute_of_layer(tt.node))
    hidden = []
    for step in range(steps):
        shares = (tt.slice(x, [step * count, 0, 0], [(step + 1) * count, *x.shape[1:]], [1, 1, 1]) for x in inputs)
        state = _CELLS[cell](tt, product(state[0], weight), state, *shares)
        state[0] = product(state[0], projection) if projection else state[0]
        hidden.append(state[0])
    while len(hidden) > 1:
        hidden = [tt.concat(hidden[first : first + _MOST_JOINED], 0) for first in range(0, len(hidden), _MOST_JOINED)]

    def value(tensor: DeviceTensor, like: Value) -> Value:
        """Without its padding."""
        x = Value(tensor.shape, like.dtype)
        tt.bind(x, tensor)
        return g.narrow(x, 2, 0, like.shape[2])

    outputs = g.reshape(value(hidden[0], tt.result), (-1, tt.result.shape[2]))
    last = [value(*pair) for pair in zip(state, ways[0].state)]
    places = np.argsort(schedule.ravel()).reshape(count, steps, batch)
    return [
        x for way in range(count) for x in (_picked(g, outputs, places[way]), *(g.narrow(y, 0, way, 1) for y in last))
    ]
