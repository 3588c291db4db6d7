"""Tensor parallel: the Graph of each chip, in which a pair of linear layers is split by column and then by row.

Before: y = linear(gelu(linear(x, w1, b1)), w2, b2)
After:  y = all_reduce(linear(gelu(linear(x, w1[mine], b1[mine])), w2[:, mine], b2 / chips))

A mixture of experts is split by expert, and ends in one all_reduce too.
"""

from __future__ import annotations

from tico.errors import DeviceError
from tico.ir import Graph, Node, Value, ops
from tico.ir.rewrite import replace
from tico.lowering.fusion.experts import gate_of, in_lanes
from tico.lowering.mesh.axes import Split
from tico.lowering.mesh.share import CannotSplit, Share
from tico.lowering.rules.collective import ALL_REDUCE
from tico.rewrites.constants.folding import FoldingBuilder


def split_weights(whole: Graph, chip: int, chips: int) -> Graph:
    graph, nodes = whole.copy(), []
    for node in graph.nodes:
        nodes += _split_pair(node, chip, chips) or _split_experts(node, chip, chips) or [node]
    graph.nodes = [node for node in nodes if node.live]
    if not any(node.op is ALL_REDUCE for node in graph.nodes):
        raise DeviceError(
            f'parallel="tensor" found no pair of linear layers to split {chips} ways. It needs an MLP whose inner '
            f"width, or attention whose heads, divide by {chips}, and whose inner values nothing else reads. "
            'Use parallel="data", or one chip.'
        )
    return graph


def _is_layer(node: Node | None) -> bool:
    return node is not None and node.op is ops.FULLY_CONNECTED and all(x.data is not None for x in node.inputs[1:])


def _split_pair(last: Node, chip: int, chips: int) -> list[Node] | None:
    """Replace `last`, if it ends a pair, and return the nodes that stand for it."""
    if not _is_layer(last):
        return None
    x, weight, *bias = last.inputs
    run, rest = divmod(x.static_shape[-1], chips)
    if rest or not x.numel:
        return None
    # The host checks integers before a run, but only those of the first chip.
    share = Share(chip, 1, lambda value, split: not value.dtype.is_integer)
    try:
        part = share.of(x, Split(x.rank - 1, run, chips))
    except CannotSplit:
        part = None
    if part is None or not _is_block(share, last):
        share.discard()
        return None
    g = share.g
    g.source = last.source
    columns = share.of(weight, Split(1, run, chips))
    partial = g.clone_with(last, part, columns, *(g.div(b, chips) for b in bias), activation="NONE")
    replace(last, [g.activate(g.op(ALL_REDUCE, partial), last.attrs["activation"])])
    return g.nodes


def _split_experts(last: Node, chip: int, chips: int) -> list[Node] | None:
    """Each chip holds some of the experts, and all chips route."""
    if last.op is not ops.EXPERTS_OUT or not last.inputs[0].numel or not (gate := gate_of(last)):
        return None
    stored = [*last.inputs[3:], *(x for node in gate if node.op is ops.EXPERTS_IN for x in node.inputs[2:])]
    count, rest = divmod(stored[0].static_shape[0], chips)
    if rest or any(x.data is None for x in stored):
        return None
    g = FoldingBuilder(last.source)
    replace(last, [g.op(ALL_REDUCE, in_lanes(g, last, lambda x: g.narrow(x, 0, chip * count, count)))])
    return g.nodes


def _is_block(share: Share, last: Node) -> bool:
    """Whether the share starts at layers that it splits by column, and no chip needs their whole results any more."""
    inner: set[Value] = set()
    for x, split in share.made:
        is_first = _is_layer(x.node) and split.axis == x.rank - 1
        if is_first or (x.node is not None and not inner.isdisjoint(x.node.inputs)):
            if x in inner:
                return False  # it is needed in two different splits
            inner.add(x)
    readers = {last, *(x.node for x in inner)}
    return bool(inner) and all(readers.issuperset(x.uses) for x in inner)
