"""What `quantize_dynamic` makes: layers with int8 weights, which round their input to its own range in every call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.errors import ExportError
from tico.export.quantized.packed import Cell, Layer

State = Sequence[Tensor]
_SMALLEST_SCALE = 6.1e-5
"""FBGEMM's, for which half floats still have room."""


def _rounded(x: Tensor, reduce_range: bool) -> Tensor:
    highest = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = ((most - least) / highest).clamp(min=1e-30)
    zero, scale = (-least / scale).round(), scale.clamp(min=_SMALLEST_SCALE)
    return (x * (1 / scale)).round().clamp(-zero, 255 - zero) * scale


def linear(x: Tensor, layer: Layer, reduce_range: bool = False) -> Tensor:
    return F.linear(x if layer.stored is None else _rounded(x, reduce_range), layer.weight(), layer.bias)


def _linear_relu(x: Tensor, layer: Layer, reduce_range: bool = False) -> Tensor:
    return linear(x, layer, reduce_range).relu()


def _lstm_step(given: Tensor, fed_back: Tensor, state: State) -> State:
    write, keep, new, show = (given + fed_back).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru_step(given: Tensor, fed_back: Tensor, state: State) -> State:
    (reset, keep, new), (reset_back, keep_back, new_back) = given.chunk(3, -1), fed_back.chunk(3, -1)
    new = (new + (reset + reset_back).sigmoid() * new_back).tanh()
    return ((state[0] - new) * (keep + keep_back).sigmoid() + new,)


def _plain_step(activation: Callable[[Tensor], Tensor], given: Tensor, fed_back: Tensor, state: State) -> State:
    return (activation(given + fed_back),)


Step = Callable[[Tensor, Tensor, State], State]


def _cell(step: Step) -> Callable[..., Any]:
    def run(x: Tensor, state: Any, of_input: Layer, of_state: Layer, *biases: Any) -> Any:
        before = (state,) if isinstance(state, Tensor) else tuple(state)
        after = step(linear(x, of_input, True), linear(before[0], of_state, True), before)
        return after[0] if isinstance(state, Tensor) else after

    return run


def _direction(step: Step, x: Tensor, state: State, cell: Cell, is_backward: bool) -> tuple[Tensor, State]:
    """Each step has a scale of its own, so the layer is unrolled."""
    order, outputs = -1 if is_backward else 1, []
    for given in linear(x, cell.of_input, cell.reduce_range).unbind(0)[::order]:
        state = step(given, linear(state[0], cell.of_state, cell.reduce_range), state)
        outputs.append(state[0])
    return torch.stack(outputs[::order]), state


def _layers(step: Step) -> Callable[..., Any]:
    def run(x: Tensor, initial: Any, cells: Sequence[Cell], *options: Any, **_: Any) -> tuple[Tensor, ...]:
        if not isinstance(cells[0], Cell):
            raise ExportError("a quantised recurrent layer gets a packed sequence. Pass it a padded tensor")
        *_, bidirectional, batch_first = options  # type: ignore[assignment]
        starts, finals = (initial,) if isinstance(initial, Tensor) else initial, []
        x, directions = x.transpose(0, int(batch_first)), 1 + bidirectional
        for first in range(0, len(cells), directions):
            made = [
                _direction(step, x, tuple(start[place] for start in starts), cells[place], place > first)
                for place in range(first, first + directions)
            ]
            x = torch.cat([outputs for outputs, _ in made], -1)
            finals += [state for _, state in made]
        return x.transpose(0, int(batch_first)), *map(torch.stack, zip(*finals))

    return run


OPERATORS: dict[str, Callable[..., Any]] = {
    "linear_dynamic": linear,
    "linear_dynamic_fp16": linear,
    "linear_relu_dynamic": _linear_relu,
    "linear_relu_dynamic_fp16": _linear_relu,
    "embedding_byte": lambda layer, indices: F.embedding(indices, layer.weight()),
    "embedding_4bit": lambda layer, indices: F.embedding(indices, layer.weight()),
    "quantized_lstm_cell_dynamic": _cell(_lstm_step),
    "quantized_gru_cell_dynamic": _cell(_gru_step),
    "quantized_rnn_tanh_cell_dynamic": _cell(partial(_plain_step, torch.tanh)),
    "quantized_rnn_relu_cell_dynamic": _cell(partial(_plain_step, torch.relu)),
}
"""Those of `torch.ops.quantized` that take and give floats."""

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.quantized_lstm: _layers(_lstm_step),
    torch.ops.aten.quantized_gru: _layers(_gru_step),
}
