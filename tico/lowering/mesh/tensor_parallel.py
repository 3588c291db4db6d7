"""Tensor parallel: the Graph that all chips run, in which a pair of linear layers is split by column and then by row.

Before: y = linear(gelu(linear(x, w1, b1)), w2, b2)
After:  y = all_reduce(linear(gelu(linear(x, w1[mine], b1[mine])), w2[:, mine], b2 / chips))

A paged cache between the two is split with them. A mixture of experts is split by expert, and ends in one all_reduce.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tico.errors import DeviceError
from tico.ir import Data, Graph, Node, Rewriter, Value, ops, rewrite, rewrites
from tico.ir.data import ZeroData
from tico.ir.rewrite import replace
from tico.lowering.fusion.experts import gate_of, in_lanes
from tico.lowering.mesh.axes import Split
from tico.lowering.mesh.parts import hide_parts, part_of
from tico.lowering.mesh.share import CannotSplit, Share, is_layer
from tico.lowering.mesh.vocabulary import split_embedding, split_output_layers
from tico.lowering.rules.collective import ALL_REDUCE
from tico.program.target import Target
from tico.rewrites.constants.folding import FoldingBuilder


class NothingToSplit(DeviceError):
    pass


def split_weights(graph: Graph, state: Mapping[str, Data], target: Target) -> tuple[dict[str, Data], dict[int, int]]:
    """Change `graph` in place. Returns the states' first values, and the widths of results that come in columns."""
    chips, nodes = target.chips, []
    rewrite(graph, [unpack_projection])
    blank = {x: name for name, x in graph.state_before.items() if isinstance(state.get(name), ZeroData)}
    for node in graph.nodes:
        nodes += _split_pair(graph, node, blank, chips) or _split_experts(node, chips) or [node]
    if not any(node.op is ALL_REDUCE for node in nodes):
        raise NothingToSplit(
            f'parallel="tensor" found no pair of linear layers to split {chips} ways. It needs an MLP whose inner '
            f"width, or attention whose heads, divide by {chips}, and whose inner values nothing else reads. "
            'Use parallel="data", or one chip.'
        )
    graph.nodes = [made for node in nodes if node.live for made in split_embedding(node, target) or [node]]
    widths = split_output_layers(graph, chips)
    hide_parts(graph)
    zeros = {
        name: ZeroData(x.static_shape, x.dtype) for name, x in graph.state_before.items() if name in blank.values()
    }
    return {**state, **zeros}, widths


@rewrites(ops.SLICE)
def unpack_projection(g: Rewriter, node: Node) -> Value | None:
    """Give each slice of a layer a layer of its own, if they differ in width as grouped Q, K and V do.

    Before: y = linear(x, w); q, k = y[..., :64], y[..., 64:80]
    After:  q, k = linear(x, w[:64]), linear(x, w[64:80])
    """
    (y,), layer = node.inputs, node.inputs[0].node
    if layer is None or not is_layer(layer):
        return None
    if layer not in g.memo:
        takes_columns = all(reader.op is ops.SLICE and reader.output.shape[:-1] == y.shape[:-1] for reader in y.uses)
        g.memo[layer] = takes_columns and len({reader.output.shape for reader in y.uses}) > 1
    if not g.memo[layer]:
        return None
    span, g.source = [node.attrs[name][-1] for name in ("begin", "size", "step")], layer.source
    return g.clone_with(layer, layer.inputs[0], *(FoldingBuilder().narrow(x, 0, *span) for x in layer.inputs[1:]))


def _counts(chips: int) -> list[int]:
    """The numbers of parts to try. With fewer than chips, several compute each, and the sum is scaled down exactly."""
    return [chips >> halvings for halvings in range(chips.bit_length() - 1) if chips % (1 << halvings) == 0]


def _split_pair(graph: Graph, last: Node, blank: Mapping[Value, str], chips: int) -> list[Node] | None:
    """Replace `last`, if it ends a pair, and return the nodes that stand for it."""
    if not is_layer(last) or not last.inputs[0].numel:
        return None
    x, weight, *bias = last.inputs
    for count in (count for count in _counts(chips) if x.shape[-1] % count == 0):
        run = x.static_shape[-1] // count
        # The host checks integers before a run, but only those that all chips have.
        share = Share(1, lambda value, split: not value.dtype.is_integer, partial(_own_part, blank), shares_heads=True)
        try:
            part = share.of(x, Split(x.rank - 1, run, count))
        except CannotSplit:
            part = None
        if part is None or (caches := _caches_of_block(graph, share, last, blank)) is None:
            share.discard()
            continue
        g = share.g
        g.source = last.source
        columns = part_of(weight, Split(1, run, count))
        columns = columns if count == chips else g.mul(columns, count / chips)
        addend = g.clone_with(last, part, columns, *(g.div(b, chips) for b in bias), activation="NONE")
        replace(last, [g.activate(g.op(ALL_REDUCE, addend), last.attrs["activation"])])
        for name, (write, split) in caches.items():
            graph.state_before[name] = share.made[write.inputs[0], split]
            graph.end.replace_input(write.output, share.made[write.output, split])
            write.remove()
        return g.nodes
    return None


def _own_part(blank: Mapping[Value, str], x: Value, split: Split) -> Value | None:
    """A cache is split only into runs of heads, so that its shape tells all entry points which heads a chip has."""
    if x.data is not None:
        return part_of(x, split)
    if x in blank and split.axis == 1 and split.period == x.shape[1]:
        return Value(split.resized(x.static_shape, 1), x.dtype, name=x.name)
    return None


def _caches_of_block(
    graph: Graph, share: Share, last: Node, blank: Mapping[Value, str]
) -> dict[str, tuple[Node, Split]] | None:
    """The writes to the caches in the share, by name.

    None unless the share starts at layers that it splits by column, and no chip needs their whole results any more.
    """
    inner: set[Value] = set()
    caches = {}
    for x, split in share.made:
        is_first = x in blank or (is_layer(x.node) and split.axis == x.rank - 1)
        if is_first or (x.node is not None and not inner.isdisjoint(x.node.inputs)):
            if x in inner:
                return None  # it is needed in two different splits
            inner.add(x)
        if (write := x.made_by(ops.PAGED_WRITE)) and write.inputs[0] in blank and x.uses.get(graph.end) == 1:
            caches[graph.state_replaced_by(write)] = write, split
    readers, stored = {last, *(x.node for x in inner)}, {write.output for write, _ in caches.values()}
    is_closed = all(readers.issuperset(x.uses.keys() - {graph.end} if x in stored else x.uses) for x in inner)
    if not inner or not is_closed or caches.keys() != {blank[x] for x in inner if x in blank}:
        return None
    return {str(name): cache for name, cache in caches.items()}


def _split_experts(last: Node, chips: int) -> list[Node] | None:
    """Each chip holds some of the experts, and all chips route."""
    if last.op is not ops.EXPERTS_OUT or not last.inputs[0].numel or not (gate := gate_of(last)):
        return None
    stored = [*last.inputs[3:], *(x for node in gate if node.op is ops.EXPERTS_IN for x in node.inputs[2:])]
    experts = stored[0].static_shape[0]
    count = next((count for count in _counts(chips) if experts % count == 0), None)
    if count is None or any(x.data is None for x in stored):
        return None
    g = FoldingBuilder(last.source)
    addend = in_lanes(g, last, partial(part_of, split=Split(0, experts // count, count)))
    replace(last, [g.op(ALL_REDUCE, addend if count == chips else g.mul(addend, count / chips))])
    return g.nodes
