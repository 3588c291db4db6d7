"""Attention over a paged cache by itself, against PyTorch's attention over whole sequences."""

from dataclasses import dataclass

import torch
from torch import nn

import tico
from tico.export.converters.network.paged import paged_attention, paged_write

WIDTH = 8
"""Each sequence has so many pages of 32."""


@dataclass(eq=False)
class Attention(nn.Module):
    sequences: int = 3
    heads: int = 4
    key_heads: int = 2
    size: int = 32
    window: int = 0
    chunk: int = 0
    cap: float = 0.0
    has_sinks: bool = False

    def __post_init__(self):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(self.sequences * WIDTH, self.key_heads, 32, self.size))
        self.register_buffer("sinks", torch.randn(self.heads) + 2 if self.has_sinks else None)
        self.eval()

    def prefill(self, q, k, v, start, pages):
        keys, values = paged_write(self.keys, k, start, pages), paged_write(self.values, v, start, pages)
        self.keys.copy_(keys), self.values.copy_(values)
        limits = self.window, self.chunk, self.cap
        return paged_attention(q, keys, values, start, pages, self.sinks, self.size**-0.5, *limits)

    decode = prefill

    def whole(self, q, k, v):
        k, v = (x.repeat_interleave(self.heads // self.key_heads, 1) for x in (k, v))
        scores, places = q @ k.mT * self.size**-0.5, torch.arange(q.shape[2])
        scores = self.cap * (scores / self.cap).tanh() if self.cap else scores
        seen = (places <= places[:, None]) & (places > places[:, None] - (self.window or 999))
        seen &= places // (self.chunk or 999) == places[:, None] // (self.chunk or 999)
        powers = scores.exp() * seen
        return powers @ v / (powers.sum(-1, keepdim=True) + (self.sinks.exp()[:, None, None] if self.has_sinks else 0))


def random_case(rng):
    """The module; and the size of a prefill, its starts, and the position at which each sequence is decoded."""
    key_heads, group = rng.choice([(1, 1), (1, 8), (2, 2), (3, 3), (4, 8), (8, 4), (8, 8), (12, 1)])
    options = dict(window=rng.choice([0, 0, 5, 32, 100, 128]), has_sinks=rng.random() < 0.3)
    sequences, size = rng.choice([1, 2, 8, 32]), rng.choice([32, 64, 64, 96, 128, 128, 256])
    module, block = Attention(sequences, key_heads * group, key_heads, size, **options), rng.choice([32, 64, 128, 256])
    return module, (
        block,
        range(0, min(2 * block, 256), block),
        [rng.randrange(min(2 * block, 256)) for _ in range(sequences)],
    )


def results(module, calls, device, **options):
    """The device's results and PyTorch's. All sequences have the same tokens, but only two are prefilled."""
    (block, starts, positions), generator = calls, torch.Generator().manual_seed(0)
    counts, length = (module.heads, module.key_heads, module.key_heads), starts[-1] + block
    tokens = [torch.randn(1, count, length, module.size, generator=generator) for count in counts]
    tables = torch.randperm(len(module.keys), generator=generator).view(-1, WIDTH)
    filled, positions = tables[:2], torch.tensor(positions)
    # The others share those pages, and start a page of their own.
    for place, position in list(enumerate(positions))[2:]:
        positions[place] = position - position % 32
        tables[place, : position // 32] = filled[place % 2, : position // 32]
    prefills = [
        (*(x[:, :, start:][:, :, :block] for x in tokens), torch.tensor([start]), pages[None])
        for pages in filled
        for start in starts
    ]
    decoding = (*(x[:, :, positions] for x in tokens), positions, tables)
    model = tico.convert_methods(module, {"prefill": prefills[0], "decode": decoding})
    with tico.load(model, device, fallback=False, **options) as session:
        actual = [*(session.run(args, entry="prefill") for args in prefills), session.run(decoding, entry="decode")]
    whole = module.whole(*tokens)
    return actual, [*(whole[:, :, start:][:, :, :block] for _ in filled for start in starts), whole[:, :, positions]]
