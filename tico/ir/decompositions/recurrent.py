"""A recurrence, step by step: unrolled where their number is fixed, and otherwise as a loop."""

from collections.abc import Callable, Sequence

from tico.ir import ops
from tico.ir.builder import Builder
from tico.ir.control import loop
from tico.ir.decompositions.registry import decomposition_of
from tico.ir.dims import is_static
from tico.ir.graph import Value
from tico.ir.ops.recurrent import Direction, directions_of

State = Sequence[Value]
"""The hidden state, and for an LSTM then the cell state. Here each is a matrix with a row for each sequence."""


def _chunks(g: Builder, x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [g.narrow(x, -1, i * size, size) for i in range(count)]


def _lstm(g: Builder, x: Value, h: Value, state: State) -> State:
    enter, forget, candidate, leave = _chunks(g, g.add(x, h), 4)
    kept = g.mul(g.op(ops.LOGISTIC, forget), state[1])
    cell = g.add(kept, g.mul(g.op(ops.LOGISTIC, enter), g.op(ops.TANH, candidate)))
    return g.mul(g.op(ops.LOGISTIC, leave), g.op(ops.TANH, cell)), cell


def _gru(g: Builder, x: Value, h: Value, state: State) -> State:
    xs, hs = _chunks(g, x, 3), _chunks(g, h, 3)
    reset, update = (g.op(ops.LOGISTIC, g.add(a, b)) for a, b in zip(xs[:2], hs[:2]))
    candidate = g.op(ops.TANH, g.add(xs[2], g.mul(reset, hs[2])))
    return [g.add(g.mul(g.sub(state[0], candidate), update), candidate)]


CELLS: dict[str, Callable[[Builder, Value, Value, State], State]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda g, x, h, state: [g.op(ops.TANH, g.add(x, h))],
    "rnn_relu": lambda g, x, h, state: [g.op(ops.RELU, g.add(x, h))],
}
"""From the input's share of the gates, the hidden state's share and the state, to the next state."""


def _step(g: Builder, cell: str, x: Value, state: State, weight: Value, bias: Value, *projection: Value) -> State:
    hidden, *rest = CELLS[cell](g, x, g.op(ops.FULLY_CONNECTED, state[0], weight, bias), state)
    return [g.op(ops.FULLY_CONNECTED, hidden, *projection) if projection else hidden, *rest]


def _weights(way: Direction[Value]) -> list[Value]:
    return [way.weight, way.bias, *filter(None, [way.projection])]


def _unrolled(g: Builder, cell: str, way: Direction[Value], state: State, backwards: bool) -> tuple[Value, State]:
    """The steps are cut and joined as rows of a matrix, which takes one reshape and not one a step."""
    steps, batch, width = way.x.shape
    rows, order, outputs = g.reshape(way.x, (steps * batch, width)), -1 if backwards else 1, []
    for step in range(int(steps))[::order]:
        state = _step(g, cell, g.narrow(rows, 0, step * batch, batch), state, *_weights(way))
        outputs.append(state[0])
    return g.reshape(g.concat(outputs[::order], 0), (steps, *state[0].shape)), state


def _looped(g: Builder, cell: str, way: Direction[Value], state: State, backwards: bool) -> tuple[Value, State]:
    steps, count = way.x.shape[0], len(state)

    def goes_on(g: Builder, done: Value, *others: Value) -> list[Value]:
        return [g.less(done, g.vector([steps]))]

    def advance(g: Builder, done: Value, outputs: Value, *others: Value) -> list[Value]:
        x, *weights = others[count:]
        place = g.sub(g.vector([steps - 1]), done) if backwards else done
        after = _step(g, cell, g.squeeze(g.gather(x, place, 0), 0), others[:count], *weights)
        start = g.concat([place, g.vector([0, 0])], 0)
        return [g.add(done, 1), g.op(ops.DYNAMIC_UPDATE_SLICE, outputs, g.unsqueeze(after[0], 0), start), *after]

    carried = [g.vector([0]), g.full((steps, *state[0].shape), 0, way.x.dtype), *state]
    _, outputs, *last = loop(g, carried, [way.x, *_weights(way)], goes_on, advance)
    return outputs, last


@decomposition_of(ops.RECURRENT)
def recurrent(g: Builder, *operands: Value, cell: str, bidirectional: bool) -> list[Value]:
    results, sweep = [], _unrolled if is_static(operands[0].shape[0]) else _looped
    for place, way in enumerate(directions_of(operands, bidirectional)):
        outputs, last = sweep(g, cell, way, [g.squeeze(x, 0) for x in way.state], place == 1)
        results += [outputs, *(g.unsqueeze(x, 0) for x in last)]
    return results
