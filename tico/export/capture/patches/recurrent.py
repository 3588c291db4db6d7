"""`nn.LSTM`, `nn.GRU` and `nn.RNN`. To find their shapes torch runs every step, which is slow and fixes the length."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tico.support.arguments import as_tuple

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _results(x: Tensor, initial: Any, *options: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    starts, time = as_tuple(initial), int(batch_first)
    outputs = x.new_empty(x.shape[time], x.shape[1 - time], starts[0].shape[2] * (1 + bidirectional))
    return outputs.transpose(0, time), *(start.new_empty(start.shape) for start in starts)


def _twin(name: str) -> Any:
    """An operator with the signature and the meaning of ATen's, whose results follow from its operands' shapes."""
    plain = getattr(torch.ops.aten, name).input
    torch.library.define(f"tico::{name}", "(" + str(plain._schema).partition("(")[2])
    torch.library.impl(f"tico::{name}", "default", lambda *args: plain(*args))
    torch.library.register_fake(f"tico::{name}", _results)
    return getattr(torch.ops.tico, name).default


RECURRENCES = {getattr(torch.ops.aten, name).input: _twin(name) for name in _NAMES}


def _choice(twin: Any, args: Any, kwargs: Any) -> Any:
    is_packed = len(args) != len(twin._schema.arguments) or not isinstance(args[3], bool)
    return None if is_packed or torch.is_autocast_enabled("cpu") else twin


CHOICES = {getattr(torch, name): partial(_choice, twin) for name, twin in zip(_NAMES, RECURRENCES.values())}
