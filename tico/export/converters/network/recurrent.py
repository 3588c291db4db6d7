"""LSTM, GRU and plain RNN. A layer projects its inputs for all steps in one product."""

from typing import Any, NamedTuple

from tico.export.capture.patches.recurrent import RECURRENCES
from tico.export.registry import Converting, aten, converts, require
from tico.ir import Value, ops
from tico.ir.decompositions.recurrent import CELLS, State
from tico.support.arguments import as_tuple


class LayerWeights(NamedTuple):
    """The weights of one layer in one direction."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


def _cell(g: Converting) -> str:
    return str(g.call.target).split(".")[1].removesuffix("_cell")


def _linear(g: Converting, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return g.op(ops.FULLY_CONNECTED, x, weight, *([bias] if bias else []))


def _direction(g: Converting, x: Value, state: State, weights: LayerWeights) -> list[Value]:
    """Its operands. The steps are rows of one matrix, since tiles would pad a small batch in each of them."""
    (steps, batch, features), width = x.shape, weights.input.shape[0]
    shares = _linear(g, g.reshape(x, (steps * batch, features)), weights.input, weights.input_bias)
    bias = weights.hidden_bias or g.full((width,), 0, x.dtype)
    return [g.reshape(shares, (steps, batch, width)), weights.hidden, bias, *state, *filter(None, [weights.projection])]


@converts(*RECURRENCES, *RECURRENCES.values())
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
    starts, directions = as_tuple(initial), 1 + bidirectional
    each, made = len(parameters) // (layers * directions), 1 + len(starts)
    results: list[Value] = []
    for layer in range(layers):
        operands = []
        for index in range(layer * directions, (layer + 1) * directions):
            own: list[Any] = parameters[index * each : (index + 1) * each]
            weights = LayerWeights(*own) if has_biases else LayerWeights(own[0], own[1], None, None, *own[2:])
            operands += _direction(g, x, [g.narrow(start, 0, index, 1) for start in starts], weights)
        outputs = g.node(ops.RECURRENT, *operands, cell=_cell(g), bidirectional=bidirectional).outputs
        x = g.concat(outputs[::made], -1)
        results += outputs
    return [g.move_axis(x, 0, int(batch_first)), *(g.concat(results[place::made], 0) for place in range(1, made))]


@converts(aten.lstm_cell.default, aten.gru_cell.default, aten.rnn_tanh_cell.default, aten.rnn_relu_cell.default)
def recurrent_cell(g: Converting, x: Value, state: Value | list[Value], *parameters: Any) -> Value | State:
    weights, before = LayerWeights(*parameters), as_tuple(state)
    shares = (
        _linear(g, x, weights.input, weights.input_bias),
        _linear(g, before[0], weights.hidden, weights.hidden_bias),
    )
    after = CELLS[_cell(g)](g, *shares, before)
    return after if isinstance(state, list) else after[0]
