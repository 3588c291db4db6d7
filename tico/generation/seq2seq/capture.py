"""An encoder-decoder of transformers as two modules over one paged cache, without knowing its architecture.

The encoder runs as it is. The decoder has no cache of its own, and sees one token of each sequence as one row. Its
attention and its positions are replaced, and only they tell the sequences apart.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tico.export.converters.network.paged import paged_attention, paged_write
from tico.generation.capture.attention import attending, refusal
from tico.generation.settings import PAGE_SIZE


@dataclass
class _Call:
    """One call of attention in the decoder."""

    is_cross: bool
    layer: int
    bias: int | None
    """Its place among the tables of position bias."""


class _Seen(Exception):
    """Ends a forward pass that has shown what it was run for."""


class Decoder(nn.Module):
    """What a trial shows of the decoder, and a way to run it with other attention. `source` is an encoder's input."""

    model: Any

    def __init__(self, model: Any, source: Tensor, longest: int, token: int) -> None:
        super().__init__()
        vars(self)["model"] = model  # no submodule, or its layers would have a second name
        self.training = model.training
        self.calls: list[_Call] = []
        self._rows: list[tuple[Tensor, Tensor]] = []
        """A token's key and value in each layer, for the caches' shapes."""
        with torch.no_grad():
            encoded = model.get_encoder()(source)[0]
            self.source_length = encoded.shape[1]
            self.blank = nn.Buffer(torch.zeros_like(encoded[:, :2]))
            """What the decoder gets for the encoder's result, once its keys and values are in the cache."""
            ids = torch.full((1, longest), token)
            table = self._table_of_positions(ids)
            self.positions = None if table is None else nn.Buffer(table)
            biases = self._probe(ids[:, :1], longest)
            self.biases = nn.Buffer(torch.stack(biases)) if biases else None
            """[tables, distance, heads]"""

    def empty_caches(self, pages: int) -> dict[str, Tensor]:
        return {
            f"{name}_{place}": x.new_zeros(pages, x.shape[1], PAGE_SIZE, x.shape[3])
            for place, pair in enumerate(self._rows)
            for name, x in zip(("keys", "values"), pair)
        }

    def run(self, ids: Tensor, positions: Tensor, encoded: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """The logits. `attend` takes a _Call, Q, K, V and the options of transformers."""
        calls, decoder = iter(self.calls), self.model.get_decoder()

        def attention(_: nn.Module, *operands: Tensor, **options: Any) -> tuple[Tensor, None]:
            return attend(next(calls), *operands[:3], **options).transpose(1, 2).contiguous(), None

        more = {}
        with attending(decoder, attention), ExitStack() as patches:
            if self.positions is not None:
                rows = F.embedding(positions, self.positions)[None]
                patches.enter_context(patch.object(decoder.embed_positions, "forward", lambda *_, **__: rows))
            elif "decoder_position_ids" in inspect.signature(self.model.forward).parameters:
                more["decoder_position_ids"] = positions[None]
            return self.logits(ids, encoded, **more)

    def logits(self, ids: Tensor, encoded: Tensor, **more: Tensor) -> Tensor:
        from transformers.modeling_outputs import BaseModelOutput

        result = BaseModelOutput(last_hidden_state=encoded)
        return self.model(encoder_outputs=result, decoder_input_ids=ids, use_cache=False, **more).logits

    def _table_of_positions(self, ids: Tensor) -> Tensor | None:
        """What the decoder adds to each position's token, whether it learns that or computes it."""
        if not isinstance(module := getattr(self.model.get_decoder(), "embed_positions", None), nn.Module):
            return None
        tables = []

        def note(_: nn.Module, __: Any, rows: Tensor) -> None:
            tables.append(rows.reshape(ids.shape[1], -1).clone())
            raise _Seen

        with module.register_forward_hook(note), suppress(_Seen):
            self.logits(ids, self.blank)
        return tables[0] if tables else None

    def _probe(self, ids: Tensor, longest: int) -> list[Tensor]:
        """Note the calls of attention. Returns the tables of position bias, which layers may share."""
        rows: dict[bool, list[tuple[Tensor, Tensor]]] = {False: [], True: []}
        biases: dict[Tensor, int] = {}
        tables: list[Tensor] = []

        def note(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
            is_cross, bias = k.shape[2] > 1, options.get("position_bias")
            if bias is not None and bias not in biases:
                if getattr(module, "has_relative_attention_bias", False) and not is_cross:
                    biases[bias] = len(tables)
                    tables.append(module.compute_bias(longest, 1)[0, :, :, 0].t().to(q.dtype))
                elif bias.any():
                    raise refusal(self.model, "its attention has a position bias of an unknown kind")
            self.calls.append(_Call(is_cross, len(rows[is_cross]), biases.get(bias)))  # type: ignore[arg-type]
            rows[is_cross].append((k[:, :, :1], v[:, :, :1]))
            return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

        with attending(self.model.get_decoder(), note):
            self.logits(ids, self.blank)
        if not self.calls:
            raise refusal(self.model, "its attention does not go through transformers' AttentionInterface")
        own, cross = ([x.shape for pair in pairs for x in pair] for pairs in rows.values())
        if own != cross:
            raise refusal(self.model, "its decoder's layers do not each have self- and cross-attention of one shape")
        self._rows = rows[False]
        return tables


class _Part(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.model, self.decoder, self.training = decoder.model, decoder, decoder.training


class _Encode(_Part):
    def stored(self, encoded: Tensor, pages: Tensor, caches: list[Tensor], padding: int = 0) -> tuple[Tensor, Any]:
        """The first position's result, which shows whether the encoder stayed finite, and the new caches."""
        caches, zero = list(caches), torch.zeros(1, dtype=torch.int64)

        def keep(call: _Call, q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
            for place, x in enumerate((k, v) if call.is_cross else (), 2 * call.layer):
                rows = F.pad(x, (0, 0, 0, padding)) if padding else x
                caches[place] = paged_write(caches[place], rows.to(caches[place].dtype), zero, pages)
            return q.new_zeros(*q.shape[:3], v.shape[3])

        self.decoder.run(zero[None], zero, encoded, keep)  # all but its projections of `encoded` is dead code
        return encoded[:, 0], caches


class EncodeText(_Encode):
    def forward(self, input_ids: Tensor, last: Tensor, pages: Tensor, caches: list[Tensor]) -> tuple[Tensor, Any]:
        """The tokens after `last` are padding."""
        mask = (torch.arange(input_ids.shape[1]) <= last[:, None]).long()
        return self.stored(self.model.get_encoder()(input_ids=input_ids, attention_mask=mask)[0], pages, caches)


class EncodeSound(_Encode):
    def forward(self, input_features: Tensor, pages: Tensor, caches: list[Tensor]) -> tuple[Tensor, Any]:
        encoded = self.model.get_encoder()(input_features)[0]
        return self.stored(encoded, pages, caches, -encoded.shape[1] % PAGE_SIZE)  # a chip fills whole pages


class Step(_Part):
    def forward(
        self,
        input_ids: Tensor,
        position: Tensor,
        pages: Tensor,
        source_last: Tensor,
        source_pages: Tensor,
        caches: list[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        """For each sequence, the logits that follow its one token; and the new caches."""
        caches, biases = list(caches), self.decoder.biases
        for x in (position, pages, source_last, source_pages):
            torch._check(x.shape[0] == input_ids.shape[0])
        masks = [] if biases is None else [_mask(table, position, pages.shape[1] * PAGE_SIZE) for table in biases]

        def attend(call: _Call, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            own = slice(2 * call.layer, 2 * call.layer + 2)
            scale, cap = options.get("scaling") or q.shape[3] ** -0.5, options.get("softcap") or 0.0
            if call.is_cross:
                return paged_attention(q, *caches[own], source_last, source_pages, None, scale, 0, 0, cap)
            caches[own] = [paged_write(old, x.to(old.dtype), position, pages) for old, x in zip(caches[own], (k, v))]
            if call.bias is None:
                window = options.get("sliding_window") or 0
                return paged_attention(q, *caches[own], position, pages, None, scale, window, 0, cap)
            k, v = (_in_order(cache, pages) for cache in caches[own])
            mixed = F.scaled_dot_product_attention(q.transpose(0, 2), k, v, masks[call.bias], scale=scale)
            return mixed.transpose(0, 2)

        return self.decoder.run(input_ids.reshape(1, -1), position, self.decoder.blank, attend)[0], caches


def _mask(table: Tensor, position: Tensor, reach: int) -> Tensor:
    """[sequences, heads, 1, reach]: each key's bias by its distance, and -inf for those that are yet to come."""
    hidden = table.new_full((1, table.shape[1]), -math.inf)
    places = (position[:, None] + 1 - torch.arange(reach)).clamp(min=0)
    return F.embedding(places, torch.cat([hidden, table])).transpose(1, 2).unsqueeze(2)


def _in_order(cache: Tensor, pages: Tensor) -> Tensor:
    """[sequences, heads, reach, size]"""
    return cache.index_select(0, pages.flatten()).unflatten(0, pages.shape).transpose(1, 2).flatten(2, 3)
