"""Tensor parallel at the two ends of a model: a large embedding, and the output layer."""

from __future__ import annotations

import math

import numpy as np

from tico.ir import Graph, Node, Value, ops
from tico.ir.rewrite import replace
from tico.lowering.mesh.axes import Split
from tico.lowering.mesh.parts import part_of
from tico.lowering.mesh.share import is_layer
from tico.lowering.rules.collective import ALL_REDUCE, IN_RANGE
from tico.program.specs import TILE_SIZE, round_up
from tico.program.target import Target
from tico.rewrites.constants.folding import FoldingBuilder

_MOST_OF_DRAM = 1 / 32
"""A smaller table stays whole, which saves a collective."""


def _rows_of(g: FoldingBuilder, constant: Value, run: int, chips: int) -> Value:
    """Each chip's `run` rows. The last chips get zeros for those that there are not."""
    missing = run * chips - constant.static_shape[0]
    return part_of(g.pad(constant, [(0, missing), *[(0, 0)] * (constant.rank - 1)]), Split(0, run, chips))


def split_embedding(node: Node, target: Target) -> list[Node] | None:
    """Each chip holds some of the rows.

    Before: y = gather(table, ids)
    After:  y = all_reduce(where(ids are mine, gather(table[mine], ids - my first), 0))
    """
    if node.op is not ops.GATHER or node.attrs["axis"] or not node.output.numel:
        return None
    table, ids = node.inputs
    is_large = 2 * int(table.numel) > _MOST_OF_DRAM * target.dram_bytes  # as bfloat16
    if table.data is None or table.rank != 2 or not table.dtype.is_float or not is_large or ids.dtype.itemsize < 4:
        return None
    g, rows, chips = FoldingBuilder(node.source), table.static_shape[0], target.chips
    run = math.ceil(rows / chips)
    first = part_of(g.constant(np.arange(chips) * run, ids.dtype), Split(0, 1, chips))
    places = g.sub(g.reshape(g.op(IN_RANGE, ids, size=rows), (1, -1)), first)
    nearest = g.clamp(places, 0, run - 1)
    found = g.gather(_rows_of(g, table, run, chips), nearest, 0)
    own = g.select(g.unsqueeze(g.equal(places, nearest), 2), found, 0)
    replace(node, [g.reshape(g.op(ALL_REDUCE, own), node.output.shape)])
    return g.nodes


def split_output_layers(graph: Graph, chips: int) -> dict[int, int]:
    """Each chip computes some columns of a result, and the host joins them. Returns each such result's width.

    Before: return tanh(linear(x, w))
    After:  return tanh(linear(x, w[mine]))
    """
    widths = {}
    for place, result in enumerate(graph.outputs):
        chain = _from_a_layer(result)
        if chain is None or (width := result.static_shape[-1]) < chips * TILE_SIZE:
            continue
        (layer, *rest), run = chain, round_up(math.ceil(width / chips))
        g = FoldingBuilder(layer.source)
        x = g.clone_with(layer, layer.inputs[0], *(_rows_of(g, y, run, chips) for y in layer.inputs[1:]))
        for node in rest:
            g.source = node.source
            shape = {"shape": (*node.output.shape[:-1], run)} if node.op is ops.RESHAPE else {}
            x = g.clone_with(node, *(y if y.data else x for y in node.inputs), **shape)
        graph.end.replace_input(result, x)
        chain[-1].remove()
        graph.nodes = [node for node in (*graph.nodes, *g.nodes) if node.live]
        widths[place] = width
    return widths


def _from_a_layer(x: Value) -> list[Node] | None:
    """The layer and the operators after it, if they treat all columns alike and nothing else reads them."""
    chain: list[Node] = []
    while (node := x.node) is not None and list(x.uses.values()) == [1] and x.dtype.is_float and x.numel:
        chain.insert(0, node)
        if is_layer(node):
            return chain
        others = [y for y in node.inputs if y.scalar is None]
        if node.op not in (*ops.ELEMENTWISE, ops.RESHAPE) or len(others) != 1 or others[0].shape[-1:] != x.shape[-1:]:
            break
        x = others[0]
    return None
