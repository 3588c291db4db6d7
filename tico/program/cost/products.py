"""The work of the launches that run on the matrix engine: products, convolutions and attention."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from tico.program.calls.table import tile_bytes, tiles_of
from tico.program.cost.rates import RATES, Work
from tico.program.cost.streams import dram_cycles
from tico.program.specs import DRAM, L1, TILE_SIZE, Memory, Spec
from tico.program.target import Target


@dataclass(frozen=True)
class Blocking:
    """How a product is spread over the cores. All sizes are in tiles."""

    height: int
    width: int
    """Each core computes `height` by `width` tiles of the result."""
    depth: int
    """It goes through the inner dimension this many tiles at a time."""
    turns: int = 1
    """It does all that so many times, once for each item of a batch that was not folded into the rows."""
    weight_reads: int = 1
    """A core that cannot hold its whole result reads the second operand again for each part of its rows."""
    input_reads: int = 1
    """It reads the first operand again for each part of its columns."""
    subblock: tuple[int, int] = (2, 4)
    """What the destination register holds at a time."""
    is_multicast: bool = False
    """Whether the second operand is sent down each column of the grid even if only one core there needs it."""


@dataclass(frozen=True)
class Product:
    """`a` is [..., rows, inner] and `b` is [..., inner, columns]."""

    a: Spec
    b: Spec
    result: Spec
    passes: int
    activation: str | None = None
    """The rate of a fused activation."""
    is_banked: bool = False
    """Whether `b` is sharded over the DRAM banks."""

    @property
    def items(self) -> int:
        return math.prod(self.result.shape[:-2])

    @property
    def has_one_matrix(self) -> bool:
        return math.prod(self.b.shape[:-2]) == 1

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The tiles of one item's rows, of the inner dimension and of the columns."""
        return tiles_of(self.result.shape[-2]), tiles_of(self.b.shape[-2]), tiles_of(self.result.shape[-1])

    def on_grid(self, down: int, across: int, folds_batch: bool) -> Blocking:
        """An even spread, with the depth that ttnn takes when it is told none."""
        rows, inner, columns = self.sizes
        depth = inner // across if min(down, across) > 1 and inner % across == 0 else math.gcd(inner, 2)
        height = math.ceil(rows * (self.items if folds_batch else 1) / down)
        return Blocking(height, math.ceil(columns / across), depth, 1 if folds_batch else self.items)


def one_of_a_stack(a: Spec, b: Spec, passes: int) -> Product:
    a, b = replace(a, shape=a.shape[-2:]), replace(b, shape=b.shape[-2:])
    return Product(a, b, replace(a, shape=(a.shape[0], b.shape[1]), memory=DRAM), passes)


def product_work(product: Product, blocking: Blocking, target: Target) -> Work:
    a, b, result = product.a, product.b, product.result
    rows, inner, columns = product.sizes
    own = blocking.turns * blocking.height * blocking.width
    blocks = math.ceil(inner / blocking.depth)
    work: dict[str, float] = defaultdict(float, {"launch": 1, "product setup": 1})
    work["pass"] = own * inner * product.passes
    unpacked = max(1, sum(blocking.subblock) / math.prod(blocking.subblock))  # tiles for each pair
    work["unpack"] = own * inner * tile_bytes(b) * unpacked
    work["pack"] = own * blocks
    work["block"] = blocking.turns * blocking.weight_reads * blocking.input_reads * blocks
    if product.activation:
        work["activation"] = own * RATES[product.activation].cycles

    # One core in each row reads `a` for that row, and one in each column reads `b`.
    down = math.ceil(rows * product.items / (blocking.turns * blocking.height))
    is_b_shared = blocking.is_multicast or (down > 1 and (product.has_one_matrix or blocking.height < rows))
    if a.memory.is_interleaved:
        rate = "multicast" if blocking.width < columns else "read"
        work[rate] = blocking.turns * blocking.input_reads * blocking.height * inner * tile_bytes(a)
    reads = blocking.turns * blocking.weight_reads
    if b.memory.is_interleaved and not product.is_banked:
        matrices = 1 if product.has_one_matrix else math.ceil(blocking.height / rows)
        rate = "multicast weights" if is_b_shared else "read weights"
        work[rate] = reads * matrices * blocking.width * inner * tile_bytes(b)
    b_bytes = b.nbytes * (reads if product.has_one_matrix else blocking.weight_reads)
    _add_traffic(work, a, a.nbytes * blocking.input_reads, target)
    if product.is_banked:
        work["dram banks"] = dram_cycles(b_bytes, target)
    else:
        _add_traffic(work, b, b_bytes, target)
    if result.memory is DRAM:
        work["dram result"] = dram_cycles(result.nbytes, target)
    elif result.memory is L1:
        work["l1 result"] = own * tile_bytes(result)
    return work


def banked_work(product: Product, depth: int, target: Target) -> Work:
    """For one row of tiles, with the operands as ttnn's DRAM-sharded product takes them."""
    a, result = (replace(x, memory=Memory.SHARDED) for x in (product.a, product.result))
    blocking = Blocking(1, math.ceil(product.sizes[2] / target.dram_banks), depth)
    return product_work(replace(product, a=a, result=result, is_banked=True), blocking, target)


def convolution_work(product: Product, blocking: Blocking, window_rows: int, target: Target) -> Work:
    """A product whose first operand is the image's windows. A core gathers them row by row, and tilizes them."""
    gathered = replace(product, a=replace(product.a, memory=Memory.SHARDED))
    work = defaultdict(float, product_work(gathered, blocking, target))
    work["window row"] = blocking.height * TILE_SIZE * window_rows
    return work


def attention_work(
    q: Spec, k: Spec, mask: Spec | None, chunks: tuple[int, int], passes: int, is_causal: bool, target: Target
) -> Work:
    """A core takes chunks of the queries, and for each it reads all keys and values of that head."""
    batch, heads, queries, size = q.shape
    q_chunk, k_chunk = (tiles_of(chunk) for chunk in chunks)
    jobs = batch * heads * math.ceil(tiles_of(queries) / q_chunk)
    own = math.ceil(jobs / math.prod(target.grid))
    steps = math.ceil(tiles_of(k.shape[2]) / k_chunk)
    if is_causal:
        steps = (steps + 1) // 2
    scores = own * steps * q_chunk * k_chunk
    work: dict[str, float] = defaultdict(float, {"launch": 1, "product setup": 1})
    work |= {"pass": scores * 2 * tiles_of(size) * passes, "attention score": scores, "attention chunk": own * steps}
    for_a_job = [(q, 2 * q_chunk * tiles_of(size)), (k, 2 * steps * k_chunk * tiles_of(size))]
    for operand, tiles in [*for_a_job, *([(mask, steps * q_chunk * k_chunk)] if mask else [])]:
        count = tiles * tile_bytes(operand)
        work["read"] += own * count
        _add_traffic(work, operand, jobs * count, target)
    return work


def decoding_work(q: Spec, keys: Spec, chunk: int, passes: int, target: Target) -> Work:
    """The cores share out the chunks of each sequence and key head, so each key and value is read once."""
    sequences, heads, count, size = keys.shape
    steps = math.ceil(sequences * heads * math.ceil(count / chunk) / math.prod(target.grid))
    scores = steps * tiles_of(q.shape[2]) * tiles_of(chunk)
    work: dict[str, float] = defaultdict(float, {"launch": 1, "product setup": 1})
    work |= {"pass": scores * 2 * tiles_of(size) * passes, "attention score": scores, "attention chunk": steps}
    work["read"] = steps * 2 * tiles_of(chunk) * tiles_of(size) * tile_bytes(keys)
    _add_traffic(work, keys, 2 * keys.nbytes, target)
    return work


def _add_traffic(work: dict[str, float], x: Spec, count: float, target: Target) -> None:
    """For `count` bytes that the cores read of `x` between them."""
    if x.memory is DRAM:
        work["dram"] += dram_cycles(count, target)
    elif x.memory is L1:
        work["l1"] += count / math.prod(target.grid)
