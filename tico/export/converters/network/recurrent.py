"""LSTM, GRU and plain RNN, unrolled. A layer projects its inputs for all steps in one product."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tico.export.registry import Converting, aten, converts, require
from tico.ir import Value, ops
from tico.ir.dims import is_static
from tico.support.arguments import as_tuple

State = Sequence[Value]
"""The hidden state, and for an LSTM then the cell state."""

Cell = Callable[[Converting, Value, Value, State], State]
"""From the projected input, the projected hidden state and the state, to the next state."""


class LayerWeights(NamedTuple):
    """The weights of one layer in one direction."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


def _linear(g: Converting, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return g.op(ops.FULLY_CONNECTED, x, weight, *([bias] if bias else []))


def _chunks(g: Converting, x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [g.narrow(x, -1, i * size, size) for i in range(count)]


def _lstm(g: Converting, x: Value, h: Value, state: State) -> State:
    enter, forget, candidate, leave = _chunks(g, g.add(x, h), 4)
    kept = g.mul(g.op(ops.LOGISTIC, forget), state[1])
    cell = g.add(kept, g.mul(g.op(ops.LOGISTIC, enter), g.op(ops.TANH, candidate)))
    return g.mul(g.op(ops.LOGISTIC, leave), g.op(ops.TANH, cell)), cell


def _gru(g: Converting, x: Value, h: Value, state: State) -> State:
    xs, hs = _chunks(g, x, 3), _chunks(g, h, 3)
    reset, update = (g.op(ops.LOGISTIC, g.add(a, b)) for a, b in zip(xs[:2], hs[:2]))
    candidate = g.op(ops.TANH, g.add(xs[2], g.mul(reset, hs[2])))
    return [g.add(g.mul(g.sub(state[0], candidate), update), candidate)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda g, x, h, state: [g.op(ops.TANH, g.add(x, h))],
    "rnn_relu": lambda g, x, h, state: [g.op(ops.RELU, g.add(x, h))],
}


def _step(g: Converting, projected: Value, state: State, weights: LayerWeights) -> State:
    cell = _CELLS[str(g.call.target).split(".")[1].removesuffix("_cell")]
    hidden, *rest = cell(g, projected, _linear(g, state[0], weights.hidden, weights.hidden_bias), state)
    return [_linear(g, hidden, weights.projection) if weights.projection else hidden, *rest]


def _at(g: Converting, x: Value, index: int) -> Value:
    return g.squeeze(g.narrow(x, 0, index, 1), 0)


def _stack(g: Converting, parts: Sequence[Value]) -> Value:
    """Rows are joined as matrices, which takes one reshape and not one a step."""
    return g.reshape(g.concat(parts, 0), (len(parts), *parts[0].shape))


def _sweep(g: Converting, x: Value, state: State, weights: LayerWeights, backwards: bool) -> tuple[Value, State]:
    """`x` is [steps, batch, features]."""
    steps, batch, features = x.shape
    projected = _linear(g, g.reshape(x, (steps * batch, features)), weights.input, weights.input_bias)
    order, outputs = -1 if backwards else 1, []
    for step in range(int(steps))[::order]:
        state = _step(g, g.narrow(projected, 0, step * batch, batch), state, weights)
        outputs.append(state[0])
    return _stack(g, outputs[::order]), state


@converts(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrent(
    g: Converting,
    x: Value,
    initial: Value | list[Value],
    parameters: list[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    require(not (train and dropout and layers > 1), "it draws random numbers; call .eval() to switch dropout off")
    x = g.move_axis(x, int(batch_first), 0)
    require(is_static(x.shape[0]), "it is unrolled, so the length of the sequence must be fixed")
    starts, directions = as_tuple(initial), 1 + bidirectional
    each = len(parameters) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own: list[Any] = parameters[index * each : (index + 1) * each]
            weights = LayerWeights(*own) if has_biases else LayerWeights(own[0], own[1], None, None, *own[2:])
            output, final = _sweep(g, x, [_at(g, start, index) for start in starts], weights, bool(direction))
            outputs.append(output)
            finals.append(final)
        x = g.concat(outputs, -1)
    return [g.move_axis(x, 0, int(batch_first)), *(_stack(g, parts) for parts in zip(*finals))]


@converts(aten.lstm_cell.default, aten.gru_cell.default, aten.rnn_tanh_cell.default, aten.rnn_relu_cell.default)
def recurrent_cell(g: Converting, x: Value, state: Value | list[Value], *parameters: Any) -> Value | State:
    weights = LayerWeights(*parameters)
    projected = _linear(g, x, weights.input, weights.input_bias)
    return _step(g, projected, state, weights) if isinstance(state, list) else _step(g, projected, [state], weights)[0]
