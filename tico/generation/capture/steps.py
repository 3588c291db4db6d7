"""A causal language model of transformers, as one step over a paged cache.

The model runs without a cache of its own, and sees the tokens of all sequences as one row. Only its attention, where
our cache sits, tells them apart.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from tico.export.converters.network.paged import paged_attention, paged_write
from tico.generation.capture.attention import attending, counting_from, probe, refusal
from tico.generation.capture.limits import longest_of
from tico.generation.capture.rope import frequencies_for, switch_of, varying_rotaries
from tico.generation.settings import GRAIN, PAGE_SIZE


class Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        takes = inspect.signature(model.forward).parameters
        if "position_ids" not in takes:
            raise refusal(model, "it takes no position_ids")
        self._keeps_logits, self._takes_cache_position = "logits_to_keep" in takes, "cache_position" in takes
        self._rotaries = varying_rotaries(model)
        self.switch = switch_of(model, self._rotaries)
        self.longest = longest_of(model.config.get_text_config(), self._rotaries, self.switch is not None)
        zero = torch.zeros(1, 1, dtype=torch.int64)
        with frequencies_for(self._rotaries, None):
            self.layers = probe(model, partial(model, input_ids=zero, position_ids=zero, use_cache=False))

    def empty_caches(self, pages: int) -> dict[str, Tensor]:
        return {
            f"{name}_{place}": x.new_zeros(pages, x.shape[1], PAGE_SIZE, x.shape[3])
            for place, layer in enumerate(self.layers)
            for name, x in (("keys", layer.key), ("values", layer.value))
        }

    def forward(
        self, input_ids: Tensor, position: Tensor, last: Tensor, pages: Tensor, length: Tensor, caches: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """For each row of `input_ids`, the logits that follow its token `last`; and the new caches.

        Later tokens are padding, and no earlier one sees them. `length` is that of the sequence's prompt.
        """
        (sequences, tokens), caches = input_ids.shape, list(caches)
        for x in (position, last, pages, length):
            torch._check(x.shape[0] == sequences)
        positions = position[:, None] + torch.arange(tokens)
        if self.longest and self.longest % GRAIN:  # padding may overhang a table of positions
            is_token = torch.arange(tokens) <= last[:, None]
            positions = torch.where(is_token, positions, positions.clamp(max=self.longest - 1))
        lengths = torch.maximum(positions + 1, length[:, None]).flatten() if self.switch else None
        positions, kept = positions.flatten(), torch.arange(sequences) * tokens + last
        more: dict[str, Any] = {"logits_to_keep": kept} if self._keeps_logits else {}
        more |= {"cache_position": positions} if self._takes_cache_position else {}
        with (
            attending(self.model, partial(self._attend, count(), position, pages, caches)),
            frequencies_for(self._rotaries, lengths),
            counting_from(self.layers, positions),
        ):
            ids = input_ids.reshape(1, -1)
            logits = self.model(input_ids=ids, position_ids=positions[None], use_cache=False, **more).logits
        return (logits if self._keeps_logits else logits[:, kept]).flatten(0, 1), caches

    def _attend(
        self,
        places: Iterator[int],
        start: Tensor,
        pages: Tensor,
        caches: list[Tensor],
        _: nn.Module,
        *operands: Tensor,
        **options: Any,
    ) -> tuple[Tensor, None]:
        place, (q, k, v) = next(places), operands[:3]
        layer, own = self.layers[place], slice(2 * place, 2 * place + 2)
        caches[own] = keys, values = [
            paged_write(old, x.to(old.dtype), start, pages) for old, x in zip(caches[own], (k, v))
        ]
        scale, cap = options.get("scaling") or q.shape[3] ** -0.5, options.get("softcap") or 0.0
        sinks = options.get("s_aux")
        mixed = paged_attention(q, keys, values, start, pages, sinks, scale, layer.window, layer.chunk, cap)
        return mixed.transpose(1, 2).contiguous(), None
