"""Tenstorrent's hand-tuned encoder layers for a batch of 8, as the launches that the cost model prices.

The grids and blocks are those of the Sentence-BERT and ViT demos in tenstorrent/tt-metal, for Wormhole. Every tensor is
bfp8, every activation is sharded in L1, and products run at LoFi. No rate was fitted to these models.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from tico.program.cost.products import Blocking, Product, attention_work, product_work
from tico.program.cost.rates import PASSES, cycles_of
from tico.program.cost.streams import streamed
from tico.program.specs import BFLOAT8_B, DRAM, L1, TILE, TILE_SIZE, Memory, Spec, round_up

BATCH, HEADS, WIDTH, LAYERS = 8, 12, 768, 12
ATTENTION_CORES = 48


class Tuned(NamedTuple):
    tokens: int
    columns: int
    """Of cores. Each of their 8 rows has one item of the batch."""
    extra_launches: tuple[tuple[str, str], ...]
    """Beside those that both have: the kind of kernel, and the tensor that it goes through."""
    published: dict[str, float]
    """A twelfth of the milliseconds that the whole model's kernels take, by chip."""


def _a_layer(items_a_second):
    return {"wormhole": 1e3 * BATCH / items_a_second / LAYERS}


TUNED = {
    "BERT-base": Tuned(384, 6, (), _a_layer(660)),
    "ViT-B": Tuned(
        197,
        8,
        (("", "qkv"), ("arithmetic", "scores"), ("", "stream"), ("arithmetic", "stream"), ("arithmetic", "stream")),
        _a_layer(1641),
    ),
}


def _sharded(*shape):
    return Spec(shape, BFLOAT8_B, TILE, Memory.SHARDED)


def _launches(tuned, target):
    tokens, size = round_up(tuned.tokens), WIDTH // HEADS
    rows, cores = tokens // TILE_SIZE, BATCH * tuned.columns
    tensors = {
        "stream": (_sharded(BATCH, tokens, WIDTH), cores),
        "qkv": (_sharded(BATCH, tokens, 3 * WIDTH), ATTENTION_CORES),
        "scores": (_sharded(BATCH, HEADS, tokens, tokens), ATTENTION_CORES),
    }

    def linear(inner, outputs, activation=None):
        weights = replace(_sharded(inner, outputs), memory=DRAM)
        product = Product(
            _sharded(BATCH, tokens, inner), weights, _sharded(BATCH, tokens, outputs), PASSES["LoFi"], activation
        )
        width, depth = (count // TILE_SIZE // tuned.columns for count in (outputs, inner))
        subblock = 1, max(n for n in range(1, 9) if width % n == 0)
        return product_work(product, Blocking(rows, width, depth, subblock=subblock), target)

    def by_heads(inner, outputs):
        operands = (_sharded(BATCH, HEADS, *shape) for shape in ((tokens, inner), (inner, outputs), (tokens, outputs)))
        height, width = BATCH * HEADS * rows // ATTENTION_CORES, outputs // TILE_SIZE
        subblock = 1, max(n for n in range(1, 9) if width % n == 0)
        blocking = Blocking(height, width, inner // TILE_SIZE, subblock=subblock)
        return product_work(Product(*operands, PASSES["LoFi"]), blocking, target)

    yield from (
        linear(WIDTH, 3 * WIDTH),
        linear(WIDTH, WIDTH),
        linear(WIDTH, 4 * WIDTH, "table"),
        linear(4 * WIDTH, WIDTH),
    )
    yield from (by_heads(size, tokens), by_heads(tokens, size))
    in_both = ("", "qkv"), ("softmax", "scores"), ("", "stream"), ("norm", "stream"), ("norm", "stream")
    for kernel, name in (*in_both, *tuned.extra_launches):
        x, count = tensors[name]
        yield streamed([kernel] * bool(kernel), [x], [x], count, target)


def seconds_of(tuned, target):
    return sum(map(cycles_of, _launches(tuned, target))) / target.hertz


def attention_seconds(batch, heads, tokens, size, target):
    """Of the fused call with its best chunks, and of two products and a softmax as the tuned layers have them."""
    cores, passes, tokens = math.prod(target.grid), PASSES["HiFi2"], round_up(tokens)
    x, keys, scores = (_sharded(batch, heads, *shape) for shape in ((tokens, size), (size, tokens), (tokens, tokens)))
    in_l1, chunks = replace(x, memory=L1), [(q, k) for q in (32, 64, 128) for k in (32, 64, 128, 256)]
    fused = min(cycles_of(attention_work(in_l1, in_l1, None, pair, passes, False, target)) for pair in chunks)
    height = math.ceil(batch * heads * tokens / TILE_SIZE / cores)
    parts = [streamed(["softmax"], [scores], [scores], cores, target)]
    for a, b, result in ((x, keys, scores), (scores, x, x)):
        blocking = Blocking(height, result.shape[-1] // TILE_SIZE, a.shape[-1] // TILE_SIZE)
        parts.append(product_work(Product(a, b, result, passes), blocking, target))
    return fused / target.hertz, sum(map(cycles_of, parts)) / target.hertz
