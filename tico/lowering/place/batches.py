"""A chain of convolutions whose batch does not fit in L1 runs on a few images at a time, each part to its end.

    Before: y = conv(conv(x))
    After:  y = concat(conv(conv(x[:4])), conv(conv(x[4:])))

Small parts stay in L1, but read the filters once each. So the chain is lowered for each size of part, and the cheapest
way through those estimates gives each node its size. A change of size goes through L1 or DRAM.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from tico.ir import Builder, Graph, Node, Source, Type, Value, ops
from tico.ir.graph import replace_uses
from tico.ir.ops.declare import fused
from tico.ir.rewrite import set_origin
from tico.lowering.fusion.activation import ACTIVATED
from tico.lowering.place.images import INPUT_IMAGE
from tico.program.cost.rates import RATES
from tico.program.cost.streams import dram_cycles
from tico.program.sharding import LARGEST_SHARD
from tico.program.specs import BFLOAT16, TILE_SIZE, Spec
from tico.program.target import Target

Pricer = Callable[[Graph], Mapping[Source, float]]
"""Lowers a Graph, and gives the cycles of the calls from each source."""

_PLAIN_CONVOLUTIONS = ops.CONV_2D, ops.DEPTHWISE_CONV_2D
CONVOLUTIONS = {*_PLAIN_CONVOLUTIONS, *map(ACTIVATED.get, _PLAIN_CONVOLUTIONS)}
_WINDOWS = {*CONVOLUTIONS, ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D}
_TRIPS_THROUGH_DRAM = 4
"""The parts are written to DRAM, read and written by the concatenation or the slices, and read again."""
_TRIPS_THROUGH_L1 = 0.5
"""The same, in trips to DRAM that would take as long."""
_UNALIGNED_PENALTY = 4
"""Parts that are not whole tiles go by way of row-major layout."""
_SHARDS_AT_EASE = 4
"""No part is tried that is smaller than one whose tensors take this fraction of the largest shard."""


@fused()
def JOIN_IMAGES(*parts: Value) -> Type:
    """The concatenation of flattened images."""
    return Type((1, 1, sum(part.static_shape[2] for part in parts), parts[0].shape[3]), parts[0].dtype)


def joins_in_l1(nbytes: int, target: Target) -> bool:
    return nbytes <= LARGEST_SHARD // 2 * math.prod(target.planning_grid)


def split_batches(graph: Graph, price: Pricer, target: Target) -> None:
    nodes = []
    for batch, group in groupby(graph.nodes, _batch_of):
        chain = list(group)
        sizes = _cheapest_sizes(chain, batch, price, target) if batch > 1 else [batch]
        nodes += _in_parts(chain, sizes, batch) if min(sizes) < batch else chain
    graph.nodes = nodes
    graph.prune()


def _batch_of(node: Node) -> int:
    """How many images the node treats each by itself. 0 if it does anything else."""
    if len(node.outputs) != 1 or node.output.rank != 4 or not node.output.dtype.is_float or not node.output.numel:
        return 0
    batch = node.output.static_shape[0]
    if node.op in _WINDOWS:
        return batch * all(x.data is not None for x in node.inputs[1:])
    if node.op is ops.CONCATENATION:
        return batch * (node.attrs["axis"] == 3)
    return batch * (node.op is INPUT_IMAGE or node.op in ops.ELEMENTWISE)


def _images_of(node: Node) -> list[Value]:
    """The operands that have a part for each image."""
    operands = () if node.op is INPUT_IMAGE else node.inputs[:1] if node.op in _WINDOWS else node.inputs
    return [x for x in operands if x.rank == 4 and x.shape[0] == node.output.shape[0]]


def _tiled_bytes(x: Value) -> int:
    return Spec((math.prod(x.static_shape[:3]), x.static_shape[3]), BFLOAT16).nbytes


def _sizes_to_try(chain: Sequence[Node], batch: int, target: Target) -> list[int]:
    """The batch and powers of two, so that each part is made of whole smaller ones."""
    if sum(node.op in CONVOLUTIONS for node in chain) < 2:
        return [batch]
    largest = max(_tiled_bytes(x) for node in chain for x in (*_images_of(node), node.output))
    at_ease = LARGEST_SHARD * math.prod(target.planning_grid) / _SHARDS_AT_EASE / (largest / batch)
    sizes = [batch]
    while sizes[-1] > max(at_ease, 1):
        sizes.append(1 << (sizes[-1] - 1).bit_length() - 1)
    return sizes


def _cheapest_sizes(chain: Sequence[Node], batch: int, price: Pricer, target: Target) -> list[int]:
    sizes = _sizes_to_try(chain, batch, target)
    if len(sizes) == 1:
        return sizes
    cycles = {size: _cycles_of_nodes(chain, size, batch, price) for size in sizes}
    places = {node: place for place, node in enumerate(chain)}

    def change(x: Value, before: int, after: int) -> float:
        if before == after:
            return 0
        trips: float = _TRIPS_THROUGH_DRAM
        if min(before, after) * math.prod(x.static_shape[1:3]) % TILE_SIZE:
            trips *= _UNALIGNED_PENALTY
        elif before < after and joins_in_l1(_tiled_bytes(x) * after // batch, target):
            trips = _TRIPS_THROUGH_L1
        return trips * RATES["dram"].cycles * dram_cycles(_tiled_bytes(x), target)

    best: dict[int, tuple[float, tuple[int, ...]]] = dict.fromkeys(sizes, (0.0, ()))
    live: list[Value] = []
    for place, node in enumerate(chain):
        shared = [x for x in _images_of(node) if x.node not in places]
        shared += [node.output] * any(reader not in places for reader in node.output.uses)
        ways = {}
        for size in sizes:
            total, way = min(
                (total + sum(change(x, before, size) for x in live), way) for before, (total, way) in best.items()
            )
            ways[size] = total + cycles[size][place] + sum(change(x, batch, size) for x in shared), (*way, size)
        best = ways
        live = [x for x in (*live, node.output) if any(places.get(reader, 0) > place for reader in x.uses)]
    return list(min(best.values())[1])


def _cycles_of_nodes(chain: Sequence[Node], size: int, batch: int, price: Pricer) -> list[float]:
    """For the whole batch, from a Graph of one part."""
    g, copies, inputs = Builder(), {}, []
    for place, node in enumerate(chain):
        g.source = replace(node.source, line=place)  # so that each node has its own
        for x in (x for x in node.inputs if x not in copies):
            shape = (size, *x.shape[1:]) if x in _images_of(node) else x.shape
            is_constant = x.data is not None and shape == x.shape
            copies[x] = Value(shape, x.dtype, data=x.data if is_constant else None)
            inputs += [copies[x]] * (not is_constant)
        copies[node.output] = _part(g, node, [copies[x] for x in node.inputs], range(size))
    members = set(chain)
    results = [copies[node.output] for node in chain if not members.issuperset(node.output.uses)]
    cycles = price(Graph(inputs, g.nodes, results))
    return [cycles.get(node.source, 0) * math.ceil(batch / size) for node in g.nodes]


def _part(g: Builder, node: Node, operands: Sequence[Value], images: range) -> Value:
    return g.clone_with(node, *operands, **{"images": images} if node.op is INPUT_IMAGE else {})


class _Parts:
    """The values that hold each image of the old values."""

    def __init__(self, batch: int) -> None:
        self.g, self._batch = Builder(), batch
        self.made: dict[Value, dict[range, Value]] = {}

    def of(self, x: Value, images: range) -> Value:
        """Images are cut and joined while they are flattened, as convolutions leave them."""
        g, parts = self.g, self.made.get(x, {range(self._batch): x})
        if images in parts:
            return parts[images]
        _, height, width, channels = x.static_shape
        pieces = []
        for held, part in parts.items():
            if shared := range(max(held.start, images.start), min(held.stop, images.stop)):
                first, count = (number * height * width for number in (shared.start - held.start, len(shared)))
                pieces.append(g.narrow(g.reshape(part, (1, 1, -1, channels)), 2, first, count))
        return g.reshape(
            g.op(JOIN_IMAGES, *pieces) if pieces[1:] else pieces[0], (len(images), height, width, channels)
        )


def _in_parts(chain: Sequence[Node], sizes: Sequence[int], batch: int) -> list[Node]:
    """The nodes that take the place of `chain`."""
    parts, members = _Parts(batch), set(chain)
    stretches = [(size, [node for _, node in group]) for size, group in groupby(zip(sizes, chain), itemgetter(0))]

    def make(count: int, wanted: range) -> None:
        """Take these images through so many stretches. Each goes as far as it can before the next starts."""
        size, stretch = stretches[count - 1]
        for first in range(wanted.start - wanted.start % size, wanted.stop, size):
            images, known = range(first, min(first + size, batch)), {}
            if images in parts.made.get(stretch[0].output, ()):
                continue
            if count > 1:
                make(count - 1, images)
            for node in stretch:
                parts.g.source = node.source
                known.update({x: parts.of(x, images) for x in _images_of(node) if x not in known})
                known[node.output] = _part(parts.g, node, [known.get(x, x) for x in node.inputs], images)
                parts.made.setdefault(node.output, {})[images] = known[node.output]

    make(len(stretches), range(batch))
    for node, size in zip(chain, sizes):
        if size == batch or not members.issuperset(node.output.uses):
            parts.g.source = node.source
            whole = parts.of(node.output, range(batch))
            set_origin(whole, node.output.origin)
            replace_uses(node.output, whole)
    for node in reversed(chain):
        if node.live:
            node.remove()
    return parts.g.nodes
