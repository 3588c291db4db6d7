"""Packed sequences, whose operators torch.export cannot trace.

A sequence's `data` is its padded tensor under a mask, which is a selection like any other. The recurrent layers and
`pad_packed_sequence` go back to the padded tensor, so that nothing is really packed unless the model reads `data`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from tico.errors import ExportError

_VF: Any = torch._VF
_SHUT = 1e4
"""Added to a gate, it gives a sigmoid of exactly 0 or 1."""


class _Layout(NamedTuple):
    lengths: Tensor
    mask: Tensor
    """[steps, batch]."""


_layouts = WeakIdKeyDictionary()
"""By the `batch_sizes` of a sequence."""
_padded_of = WeakIdKeyDictionary()
"""By its `data`: the padded tensor, the layout, and the version that `data` had."""


def _is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None  # in this thread


def _layout_of(batch_sizes: Tensor) -> _Layout:
    if batch_sizes not in _layouts:
        raise ExportError(
            "it takes a PackedSequence. Pass the padded tensor and the lengths, and pack them in forward()"
        )
    return _layouts[batch_sizes]


def _packed(padded: Tensor, layout: _Layout) -> Tensor:
    data = padded[layout.mask]
    _padded_of[data] = padded, layout, data._version
    return data


def _unpacked(data: Tensor, layout: _Layout, fill: float) -> Tensor:
    """[steps, batch, ...], with `fill` after the end of each sequence."""
    padded, its_layout, version = _padded_of.get(data, (None, None, None))
    mask = layout.mask
    if its_layout is not layout or version != data._version:
        return data.new_full((*mask.shape, *data.shape[1:]), fill).index_put((mask,), data)
    return padded.masked_fill(~mask.reshape(*mask.shape, *[1] * (padded.ndim - 2)), fill)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if not _is_tracing():
        return torch._pack_padded_sequence(x, lengths, batch_first)
    x = x.transpose(0, 1) if batch_first else x
    steps = torch.arange(x.shape[0])
    lengths = steps.index_select(0, lengths - 1) + 1  # which fails for a length that does not fit
    layout = _Layout(lengths, steps[:, None] < lengths)
    counts = layout.mask.sum(1)
    batch_sizes = counts[counts > 0]
    torch._check(batch_sizes.shape[0] <= x.shape[0])
    _layouts[batch_sizes] = layout
    return _packed(x, layout), batch_sizes


def _pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: Any) -> tuple[Tensor, Tensor]:
    if not _is_tracing():
        return torch._pad_packed_sequence(data, batch_sizes, batch_first, fill, length)
    layout = _layout_of(batch_sizes)
    x = _unpacked(data, layout, fill)
    if free_unbacked_symbols(length):  # the longest sequence's
        x = x.index_select(0, torch.arange(length))
    else:
        x = F.pad(x, [0, 0] * (x.ndim - 1) + [0, length - x.shape[0]], value=fill)
    return x.transpose(0, 1) if batch_first else x, layout.lengths


def _at_steps(x: Tensor, steps: Tensor) -> Tensor:
    """`x[steps[..., b], b]`."""
    rows = steps * x.shape[1] + torch.arange(x.shape[1])
    return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _one_way(rnn: Any, x: Tensor, state: list[Tensor], weights: list[Tensor], layout: _Layout) -> list[Tensor]:
    """The outputs and the last state of one layer. Its steps after a sequence's end change nothing that is returned."""
    options = rnn.bias, 1, 0.0, False, False, False
    if rnn.mode != "LSTM":
        outputs = getattr(_VF, rnn.mode.lower())(x, state[0], weights, *options)[0]
        return [outputs, _at_steps(outputs, layout.lengths - 1)]
    # One more input marks the padding. It shuts the input gate and opens the forget gate, which keeps the cell.
    gates = [weights[0].new_full((rnn.hidden_size, 1), shift) for shift in (-_SHUT, _SHUT, 0, 0)]
    x = torch.cat([x, (~layout.mask).unsqueeze(-1).to(x.dtype)], -1)
    outputs, _, cell = _VF.lstm(x, state, [torch.cat([weights[0], torch.cat(gates)], 1), *weights[1:]], *options)
    return [outputs, _at_steps(outputs, layout.lengths - 1), cell[0]]


def _recur(rnn: Any, sequence: PackedSequence, first: Any) -> tuple[PackedSequence, Any]:
    rnn._update_flat_weights()
    layout, directions = _layout_of(sequence.batch_sizes), 1 + rnn.bidirectional
    x, count = _unpacked(sequence.data, layout, 0), rnn.num_layers * directions
    if first is None:
        widths = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size][: 1 + (rnn.mode == "LSTM")]
        starts = [x.new_zeros(count, x.shape[1], width) for width in widths]
    else:
        first = rnn.permute_hidden(first, sequence.sorted_indices)
        starts = list(first) if rnn.mode == "LSTM" else [first]
    steps = torch.arange(x.shape[0])[:, None]
    backwards = torch.where(layout.mask, layout.lengths - 1 - steps, steps)
    each, finals = len(rnn._flat_weights) // count, []
    for layer in range(rnn.num_layers):
        x = F.dropout(x, rnn.dropout, rnn.training) if layer else x
        sides: list[Tensor] = []
        for index in range(layer * directions, (layer + 1) * directions):
            state, weights = [start[index : index + 1] for start in starts], rnn._flat_weights[index * each :][:each]
            outputs, *final = _one_way(rnn, _at_steps(x, backwards) if sides else x, state, weights, layout)
            sides.append(_at_steps(outputs, backwards) if sides else outputs)
            finals.append(final)
        x = torch.cat(sides, -1)
    last = tuple(torch.stack(parts) for parts in zip(*finals))
    hidden = rnn.permute_hidden(last if rnn.mode == "LSTM" else last[0], sequence.unsorted_indices)
    return sequence._replace(data=_packed(x, layout)), hidden


def _forward(plain: Any) -> Any:
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        return (
            _recur(self, input, hx) if isinstance(input, PackedSequence) and _is_tracing() else plain(self, input, hx)
        )

    return forward


@contextmanager
def packed_sequences() -> Iterator[None]:
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(_VF, _pack_padded_sequence=_pack, _pad_packed_sequence=_pad))
        for layer in (nn.LSTM, nn.GRU, nn.RNN):
            patches.enter_context(patch.object(layer, "forward", _forward(layer.forward)))
        yield
