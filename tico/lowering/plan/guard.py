"""Which integers the host must check before a run, because a chip would wrap them or index with them unchecked.

Only those that follow from the inputs by integer and boolean operators can be known beforehand.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tico.ir import DType, Graph, Node, ops
from tico.program.steps import Guard, Limit, Program, Upload


def guard_of(graph: Graph, program: Program) -> Guard:
    on_host = {step.node for step in program.host_steps}
    bounded = {(step.host.value, step.bounds) for step in program.steps if isinstance(step, Upload)}
    known = {*graph.inputs, *graph.constants()}
    limits: list[Limit] = []
    for node in graph.nodes:
        if node.op.name in ops.BY_NAME and not node.op.nests and known.issuperset(node.inputs):
            known.update(value for value in node.outputs if not value.dtype.is_float)
        if node not in on_host:
            limits += (limit for limit in _limits(node, bounded) if limit.value in known and limit.value.numel)
    needed, nodes = {limit.value for limit in limits}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return Guard(graph.inputs, nodes[::-1], limits)


def _limits(node: Node, bounded: Collection[object]) -> Iterator[Limit]:
    if node.op.indices is not None:
        indices, sizes = node.op.indices(node)
        # Along one axis, lowering has checked a constant, and an upload checks an input.
        if len(sizes) > 1 or not (indices.data is not None or (indices, (0, sizes[0] - 1)) in bounded):
            yield Limit(node, indices, sizes)
    from_float = node.op is ops.CAST and node.inputs[0].dtype.is_float
    if node.output.dtype is DType.INT64 and (node.op.may_overflow or from_float):
        yield Limit(node, node.output)
