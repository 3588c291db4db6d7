"""A causal language model of transformers, as two methods around a key-value cache of fixed size.

The model runs without a cache of its own. Ours sits in the attention function, which transformers lets us replace, so
nothing here knows an architecture.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tico.errors import ExportError
from tico.generation.limits import first_frequencies

_ATTENTION = "tt_export_cached"
_UNSUPPORTED_ARGUMENTS = {"softcap": "caps its scores", "s_aux": "has sinks", "position_bias": "has a position bias"}


def refusal(model: Any, reason: str) -> ExportError:
    return ExportError(
        f"{type(model).__name__} cannot be exported for generation: {reason}. "
        "A single forward pass may still export: leave out --task, or use tico.convert()."
    )


@contextmanager
def _attending(model: Any, attend: Any) -> Iterator[None]:
    """Make `attend` the model's attention for a while. transformers then builds no mask of its own."""
    from transformers import AttentionInterface

    before = model.config._attn_implementation
    AttentionInterface.register(_ATTENTION, attend)
    model.config._attn_implementation = _ATTENTION
    try:
        with first_frequencies(model):
            yield
    finally:
        model.config._attn_implementation = before
        AttentionInterface.register(_ATTENTION, None)


class Steps(nn.Module):
    """`prefill` and `decode` both write their tokens' keys and values at `position`, and give one row of logits."""

    def __init__(self, model: Any, cache_size: int) -> None:
        super().__init__()
        self.model, self.cache_size = model, cache_size
        self.training = model.training
        self._takes = inspect.signature(model.forward).parameters.keys()
        if "position_ids" not in self._takes:
            raise refusal(model, "it takes no position_ids")
        layers = self._probe()
        if not layers:
            raise refusal(model, "its attention does not go through transformers' AttentionInterface")
        for layer, pair in enumerate(layers):
            for name, x in zip(("keys", "values"), pair):
                self.register_buffer(f"{name}_{layer}", x.new_zeros(1, x.shape[1], cache_size, x.shape[3]))

    def prefill(self, input_ids: Tensor, position: Tensor, last: Tensor) -> Tensor:
        """The logits that follow `input_ids[0, last]`. Later tokens are padding, and no earlier one sees them."""
        positions = position + torch.arange(input_ids.shape[1])
        if "logits_to_keep" in self._takes:
            return self._logits(input_ids, positions, logits_to_keep=last)[0]
        return self._logits(input_ids, positions)[0, last]

    def decode(self, input_ids: Tensor, position: Tensor) -> Tensor:
        return self._logits(input_ids, position)[0]

    def _logits(self, input_ids: Tensor, positions: Tensor, **more: Any) -> Tensor:
        visible = (torch.arange(self.cache_size) <= positions[:, None])[None, None]
        with _attending(self.model, partial(self._attend, count(), positions, visible)):
            return self.model(input_ids=input_ids, position_ids=positions[None], use_cache=False, **more).logits

    def _attend(
        self, layers: Iterator[int], positions: Tensor, visible: Tensor, _: Any, *operands: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        layer, (q, k, v) = next(layers), operands[:3]
        keys = getattr(self, f"keys_{layer}").index_copy_(2, positions, k)
        values = getattr(self, f"values_{layer}").index_copy_(2, positions, v)
        mixed = F.scaled_dot_product_attention(q, keys, values, visible, scale=options.get("scaling"), enable_gqa=True)
        return mixed.transpose(1, 2).contiguous(), None

    def _probe(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values for one token."""
        layers = []

        def note(_: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
            for name, trait in _UNSUPPORTED_ARGUMENTS.items():
                if options.get(name) is not None:
                    raise refusal(self.model, f"its attention {trait}")
            if attention_mask is not None:
                raise refusal(self.model, "its attention has a mask of its own")
            layers.append((k, v))
            return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

        zero = torch.zeros(1, 1, dtype=torch.int64)
        with _attending(self.model, note), torch.no_grad():
            self.model(input_ids=zero, position_ids=zero, use_cache=False)
        return layers
