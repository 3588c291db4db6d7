"""Kernels of a paged cache. They take any strides, and read no copy of a cache whose heads are its outermost axis."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.ir import ops
from tico.kernels.registry import kernel


def by_head(cache: Tensor) -> Tensor:
    """[G, P * B, D]"""
    return cache.transpose(0, 1).flatten(1, 2)


class Step:
    """Where a step's tokens lie in the cache, and what they see. All layers with one window can share it."""

    def __init__(
        self, start: Tensor, pages: Tensor, tokens: int, cache: tuple[int, ...], window: int = 0, chunk: int = 0
    ) -> None:
        self._count, self._heads, self._length = cache[:3]
        self._pages, self._window, self._chunk = pages.long(), window, chunk
        self._positions = start.long()[:, None] + torch.arange(tokens // len(start), device="cpu")
        reach = pages.shape[1] * self._length
        for name, numbers, size in (("position", self._positions, reach), ("page", pages, self._count)):
            for number in map(int, numbers.aminmax()):
                if not 0 <= number < size:
                    raise IndexError(f"the {name} is {number}, and only 0 to {size - 1} exist")

    @cached_property
    def slots(self) -> Tensor:
        """For each token, its row of `by_head`."""
        pages = self._pages.gather(1, self._positions // self._length)
        return (pages * self._length + self._positions % self._length).flatten()

    @cached_property
    def _firsts(self) -> Tensor:
        """The first position that each token sees."""
        positions = self._positions
        firsts = (positions - self._window + 1).clamp(min=0) if self._window else torch.zeros_like(positions)
        return torch.maximum(firsts, positions - positions % self._chunk) if self._chunk else firsts

    @cached_property
    def _columns(self) -> Tensor:
        """The places in each sequence's page table that it reads. Shorter ones repeat their last, behind the mask."""
        first, last = self._firsts[:, :1] // self._length, self._positions[:, -1:] // self._length
        return first + torch.arange(int((last - first).max()) + 1, device="cpu")

    @cached_property
    def _read_pages(self) -> Tensor:
        return self._pages.gather(1, torch.minimum(self._columns, self._positions[:, -1:] // self._length))

    @cached_property
    def _run(self) -> tuple[int, int] | None:
        """The first row and the number of rows, if there is one sequence and its pages follow each other."""
        pages, first = self._read_pages[0].tolist(), int(self._firsts[0, 0])
        if len(self._pages) > 1 or pages != list(range(pages[0], pages[0] + len(pages))):
            return None
        return pages[0] * self._length + first % self._length, int(self._positions[0, -1]) + 1 - first

    @cached_property
    def _parts(self) -> Tensor:
        heads = torch.arange(self._heads, device="cpu")[:, None]
        return (heads * self._count + self._read_pages[:, None]).flatten()

    def read(self, cache: Tensor) -> Tensor:
        """[N, G, keys, D]"""
        rows = by_head(cache)
        if self._run is not None:
            return rows.narrow(1, *self._run)[None]
        parts = rows.reshape(self._heads * self._count, -1).index_select(0, self._parts)
        return parts.view(len(self._pages), self._heads, -1, cache.shape[3])

    @cached_property
    def visible(self) -> Tensor | None:
        """[N, 1, S, keys], unless every query sees all that `read` gives."""
        if self._run is None:
            keys = (self._columns[..., None] * self._length + torch.arange(self._length, device="cpu")).flatten(1)
        elif self._positions.numel() > 1:
            keys = self._firsts[:, :1] + torch.arange(self._run[1], device="cpu")
        else:
            return None
        return ((keys[:, None] <= self._positions[..., None]) & (keys[:, None] >= self._firsts[..., None]))[:, None]


def attend(
    step: Step, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None, *, scale: float, cap: float
) -> Tensor:
    k, v = step.read(keys), step.read(values)
    (sequences, groups, _, size), (_, heads, tokens, _) = k.shape, q.shape
    rows = q.reshape(heads, sequences, -1, size).transpose(0, 1)
    if cap or sinks is not None:
        mixed = _spelled_out(rows, k, v, step.visible, sinks, scale, cap)
    elif tokens == sequences:  # the heads that share their keys become rows of one product
        mixed = F.scaled_dot_product_attention(
            rows.reshape(sequences, groups, -1, size), k, v, step.visible, scale=scale
        )
    else:
        mixed = F.scaled_dot_product_attention(rows, k, v, step.visible, scale=scale, enable_gqa=heads != groups)
    return mixed.reshape(sequences, heads, -1, v.shape[3]).transpose(0, 1).reshape(1, heads, tokens, -1)


def _spelled_out(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, sinks: Tensor | None, scale: float, cap: float
) -> Tensor:
    wide, grouped = torch.promote_types(q.dtype, torch.float32), (*k.shape[:2], -1)
    scores = (q.to(wide).reshape(*grouped, q.shape[3]) @ k.to(wide).mT * scale).view(*q.shape[:3], -1)
    if cap:
        scores = (scores / cap).tanh() * cap
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).view(-1, 1, 1).expand(*q.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return (weights.reshape(*grouped, k.shape[2]) @ v.to(wide)).to(q.dtype)


@kernel(ops.PAGED_WRITE)
def paged_write(cache: Tensor, rows: Tensor, start: Tensor, pages: Tensor) -> Tensor:
    written = by_head(cache).index_copy(1, Step(start, pages, rows.shape[2], cache.shape).slots, rows[0])
    return written.unflatten(1, (len(cache), -1)).transpose(0, 1)


@kernel(ops.PAGED_ATTENTION)
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    pages: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    window: int,
    chunk: int,
    cap: float,
) -> Tensor:
    step = Step(start, pages, q.shape[2], keys.shape, window, chunk)
    return attend(step, q, keys, values, sinks, scale=scale, cap=cap)
