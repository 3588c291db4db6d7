"""Which integers the host must check before a run, because a chip would wrap them or index with them unchecked.

Only those that follow from the inputs by integer and boolean operators can be known beforehand.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tico.ir import DType, Graph, Node, Value, ops
from tico.lowering.fused import CACHED_ATTENTION

_MAY_GROW = {
    *(ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FLOOR_DIV, ops.POW, ops.SQUARE, ops.NEG, ops.ABS),
    *(ops.SUM, ops.CUMSUM, ops.REDUCE_PROD, ops.BATCH_MATMUL, ops.SCATTER_ND),
}


class Limit(NamedTuple):
    """`node` indexes with `value`, whose last axis runs through `sizes`. With no sizes, it makes `value` in int32."""

    node: Node
    value: Value
    sizes: tuple[int, ...] = ()


@dataclass
class Guard:
    """`nodes` compute the limited values from the Graph's `inputs`."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)


def guard_of(graph: Graph, on_host: Collection[Node]) -> Guard:
    known = {*graph.inputs, *graph.constants()}
    limits: list[Limit] = []
    for node in graph.nodes:
        if node.op.name in ops.BY_NAME and known.issuperset(node.inputs):
            known.update(value for value in node.outputs if not value.dtype.is_float)
        if node not in on_host:
            limits += (limit for limit in _limits(node) if limit.value in known and limit.value.numel)
    needed, nodes = {limit.value for limit in limits}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return Guard(graph.inputs, nodes[::-1], limits)


def _limits(node: Node) -> Iterator[Limit]:
    if node.op in (ops.GATHER, ops.GATHER_ELEMENTS):
        x, indices = node.inputs
        if indices.node is not None:  # a constant is checked in lowering, and an input by its upload
            yield Limit(node, indices, (x.static_shape[node.attrs["axis"]],))
    elif node.op in (ops.GATHER_ND, ops.SCATTER_ND):
        x, indices = node.inputs if node.op is ops.GATHER_ND else (node.output, node.inputs[0])
        yield Limit(node, indices, x.static_shape[: indices.static_shape[-1]])
    elif node.op is CACHED_ATTENTION:
        yield Limit(node, node.inputs[3], (node.inputs[1].static_shape[2],))
    from_float = node.op is ops.CAST and node.inputs[0].dtype.is_float
    if node.output.dtype is DType.INT64 and (node.op in _MAY_GROW or from_float):
        yield Limit(node, node.output)
