"""From tokens to logits through the signatures `prefill` and `decode`, which serve one sequence."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tico.generation.settings import settings_of
from tico.runtime.session import Session, loaded_model

_tensor = partial(torch.tensor, device="cpu")


def prefill(session: Session, tokens: Sequence[int]) -> Tensor:
    """Fill the cache from its start, a block at a time. Returns the logits that follow the last token."""
    model = loaded_model(session).model
    block = model.entries["prefill"].graph.inputs[0].static_shape[1]
    latest = settings_of(model).room_of_signatures - block
    for start in range(0, len(tokens), block):
        start = min(start, latest)  # a block that would overhang the cache repeats some tokens instead
        part = list(tokens[start : start + block])
        ids = _tensor([part + [0] * (block - len(part))])
        logits = session.run((ids, _tensor([start]), _tensor([len(part) - 1])), entry="prefill")
    return logits[0]


def decode(session: Session, token: int, position: int) -> Tensor:
    return session.run((_tensor([[token]]), _tensor([position])), entry="decode")[0]
