"""Attention as its kernels go through the keys: a chunk at a time, with the running result in bfloat16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.emulator.kernels.engine import TF32_BITS, Engine, nearest, packed, truncated
from tico.devices.ttnn.emulator.kernels.functions import fast_exp
from tico.devices.ttnn.emulator.kernels.table import Launch, models
from tico.devices.ttnn.emulator.meanings.attention import times_each_tile
from tico.devices.ttnn.emulator.meanings.decoding import place_in
from tico.devices.ttnn.emulator.meanings.paging import Seen, seen_in_decoding, seen_in_prefill
from tico.program.specs import BFLOAT16, FLOAT32, TILE_SIZE, DataType, TtnnObject

_LOWEST = torch.finfo(torch.bfloat16).min
_HALF_TILE = TILE_SIZE // 2


class _Sums(NamedTuple):
    """Over the keys so far: the largest score, the sum of the powers, and that of the powers times the values."""

    largest: Tensor
    total: Tensor
    mixed: Tensor


class _RunningSoftmax:
    """The softmax of scores times values. `buffers` is the format of the scores, their powers and their sum."""

    def __init__(self, engine: Engine, scale: float, exp: Callable[[Tensor], Tensor], buffers: DataType) -> None:
        self._engine, self._scale, self._exp, self._buffers = engine, scale, exp, buffers
        self._sums: _Sums | None = None

    def add(self, scores: Tensor, values: Tensor | None, is_apart: bool = False) -> None:
        """Without `values` the scores are a sink's. A chunk `is_apart` on a core that knows no other's largest."""
        largest = packed(scores.amax(-1, keepdim=True)).clamp_(min=_LOWEST)
        if self._sums and not is_apart:
            largest = torch.maximum(largest, self._sums.largest)
        powers = self._read(self._exp((scores - largest).mul_(self._scale)))
        total = packed(powers.sum(-1, keepdim=True), self._buffers)
        mixed = torch.zeros_like(total) if values is None else self._engine.matmul(powers, values, is_short=True)
        sums = _Sums(largest, total, packed(mixed))
        if self._sums:
            if is_apart:
                sums = self._rescaled(sums, torch.maximum(largest, self._sums.largest))
            earlier = self._rescaled(self._sums, sums.largest)
            total, mixed = packed(earlier.total + sums.total, self._buffers), packed(earlier.mixed + sums.mixed)
            sums = _Sums(sums.largest, total, mixed)
        self._sums = sums

    def _rescaled(self, sums: _Sums, largest: Tensor) -> _Sums:
        factor = packed(((sums.largest - largest) * self._scale).exp_())
        return _Sums(largest, self._read(sums.total) * factor, packed(sums.mixed * factor))

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return self._read(self._engine.matmul(q, k.mT, is_short=True))

    def result(self) -> Tensor:
        assert self._sums
        _, total, mixed = self._sums
        return self._engine.multiply(mixed, packed(1 / self._read(total), self._buffers))

    def _read(self, x: Tensor) -> Tensor:
        """After a trip through a buffer."""
        return truncated(x, TF32_BITS) if self._buffers is FLOAT32 else packed(x)


def _exp_for(program_config: TtnnObject | None) -> Callable[[Tensor], Tensor]:
    return fast_exp if program_config is None or program_config.option("exp_approx_mode", True) else torch.exp_


def _chunks(keys: int, program_config: TtnnObject | None, default: int) -> list[slice]:
    size = (program_config and program_config.option("k_chunk_size")) or default
    return [slice(start, min(start + size, keys)) for start in range(0, keys, size)]


@models("transformer.scaled_dot_product_attention")
def attention(
    launch: Launch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    attention_sink: Tensor | None = None,
    program_config: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
) -> Tensor:
    engine = Engine(2).configured(compute_kernel_config)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    running = _RunningSoftmax(engine, scale, _exp_for(program_config), engine.dst)
    q, k, v = q.contiguous(), *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if attn_mask is not None:  # the kernel scales the mask with the scores, so ttnn divides it first
        attn_mask = rounded(attn_mask / scale, BFLOAT16)
    elif is_causal:
        attn_mask = torch.full((q.shape[2], k.shape[2]), -torch.inf, device="cpu").triu(1)
    for chunk in _chunks(k.shape[2], program_config, TILE_SIZE):
        scores = running.scores(q, k[:, :, chunk])
        if attn_mask is not None:
            scores = engine.held(nearest(scores.add_(attn_mask[..., chunk]), TF32_BITS))
        running.add(scores, v[:, :, chunk])
    if attention_sink is not None:
        running.add(attention_sink.expand(*q.shape[:-1], 1), None)
    return launch.packed(running.result())


@models("transformer.scaled_dot_product_attention_decode")
def decode_attention(
    launch: Launch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cur_pos_tensor: Tensor,
    scale: float,
    program_config: TtnnObject | None = None,
    compute_kernel_config: TtnnObject | None = None,
) -> Tensor:
    """Its buffers are always bfloat16. Heads that fit half a tile get the fast exp, whatever is asked."""
    exp = fast_exp if q.shape[2] <= _HALF_TILE else _exp_for(program_config)
    running = _RunningSoftmax(Engine(2).configured(compute_kernel_config), scale, exp, BFLOAT16)
    groups = q.reshape(1, k.shape[1], -1, q.shape[3])
    for chunk in _chunks(place_in(k, cur_pos_tensor) + 1, program_config, 4 * TILE_SIZE):
        running.add(running.scores(groups, k[:, :, chunk]), v[:, :, chunk], is_apart=True)
    return launch.packed(running.result().reshape(q.shape))


def _through_pages(running: _RunningSoftmax, seen: Seen, program_config: TtnnObject, is_apart: bool) -> Tensor:
    for chunk in _chunks(seen.keys.shape[1], program_config, TILE_SIZE):
        if not (hidden := seen.hidden[:, chunk]).all():
            scores = running.scores(seen.q, seen.keys[:, chunk]).masked_fill(hidden, -torch.inf)
            if seen.bias is not None:
                scores = rounded(scores + seen.bias[..., chunk], BFLOAT16)
            running.add(scores, seen.values[:, chunk], is_apart)
    if seen.sinks is not None:
        running.add(seen.sinks, None)
    return running.result()


@models("transformer.paged_scaled_dot_product_attention_decode")
def paged_decode_attention(launch: Launch, q: Tensor, k: Tensor, v: Tensor, *, scale: float, **options: Any) -> Tensor:
    config, engine = options["program_config"], Engine(2).configured(options["compute_kernel_config"])
    exp = fast_exp if q.shape[2] <= _HALF_TILE else _exp_for(config)
    every = seen_in_decoding(q, k, v, **options)
    mixed = [_through_pages(_RunningSoftmax(engine, scale, exp, BFLOAT16), seen, config, True) for seen in every]
    return launch.packed(torch.stack(mixed).reshape(q.shape))


@models("transformer.chunked_scaled_dot_product_attention")
def chunked_attention(launch: Launch, q: Tensor, *operands: Tensor, scale: float, **options: Any) -> Tensor:
    config, engine = options["program_config"], Engine(2).configured(options["compute_kernel_config"])
    running = _RunningSoftmax(engine, scale, _exp_for(config), engine.dst)
    return launch.packed(
        _through_pages(running, seen_in_prefill(q, *operands, **options), config, False).reshape(q.shape)
    )


@models("experimental.paged_update_cache", "experimental.paged_fill_cache")
def write_pages(launch: Launch, cache: Tensor, new: Tensor, *table: Tensor, **options: Any) -> Tensor:
    """Only the new rows are rounded. A fill copies tiles that have the cache's format already."""
    return launch.meaning(cache, new if table else launch.packed(new), *table, **options)


@models("experimental.rotary_embedding_hf")
def rotary_embedding(
    launch: Launch,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    compute_kernel_config: TtnnObject | None = None,
    **options: Any,
) -> Tensor:
    engine = Engine().configured(compute_kernel_config)
    first, second = x.chunk(2, -1)
    terms = engine.multiply(x, cos), engine.multiply(torch.cat([-second, first], -1), sin)
    return launch.packed(engine.add(*map(launch.packed, terms)))


@models("experimental.rotary_embedding_llama")
def rotary_embedding_of_pairs(
    launch: Launch,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    matrix: Tensor,
    *,
    compute_kernel_config: TtnnObject | None = None,
) -> Tensor:
    engine = Engine().configured(compute_kernel_config)
    terms = engine.multiply(x, cos), engine.multiply(launch.packed(times_each_tile(x, matrix)), sin)
    return launch.packed(engine.add(*map(launch.packed, terms)))
