"""Finds, on the example, arithmetic that bfloat16 would spoil although no operator shows it, as offsets that cancel.

Only cheap operators on small tensors before the first layer are computed, so a model's size adds no time or memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tico.comparison.compare import Tolerance, compare
from tico.errors import InputError
from tico.ir import Data, DType, Entry, Graph, GraphError, Node, Value
from tico.ir.digits import Digits
from tico.kernels import run_node
from tico.runtime.inputs import as_tensor, sizes_of
from tico.runtime.structure import bind

_LARGEST_TENSOR, _MOST_ELEMENTS = 1 << 21, 1 << 24
_BEARABLE = Tolerance(max_error=0.04, rel_l2=0.02, min_pcc=-1)
"""About ten roundings' worth."""
_LARGEST_BFLOAT16 = torch.finfo(torch.bfloat16).max


def mark_cancellation(entry: Entry, state: Mapping[str, Data], example: Any) -> None:
    """Set `needs_float32` in the source of each such node. `example` is (args, kwargs), or None."""
    if example is None:
        return
    try:
        inputs = [as_tensor(item, value) for item, value in zip(bind(entry, *example), entry.graph.inputs)]
        sizes = sizes_of(entry, inputs)
        graph = entry.graph.copy(sizes) if sizes else entry.graph
    except (InputError, GraphError):  # a saved program's example need not fit it
        return
    if any(type(tensor) is not Tensor for tensor in inputs):  # a fake tensor has no numbers
        return
    with torch.no_grad():
        spoiled = _spoiled(graph, inputs, state)
    for original, node in zip(reversed(entry.graph.nodes), reversed(graph.nodes), strict=True):
        if not spoiled.isdisjoint(node.outputs):
            original.source = replace(original.source, needs_float32=True)
            spoiled.update(x for x in node.inputs if x.dtype.is_float)


def _affordable(graph: Graph, digits: Digits) -> list[Node]:
    nodes, elements = [], 0
    known = {*graph.inputs, *graph.state_before.values(), *graph.constants()}
    for node in graph.nodes:
        if node.output in digits.behind_a_layer or not known.issuperset(node.inputs):
            continue
        largest = max(int(x.numel) for x in (*node.inputs, *node.outputs))
        if largest <= _LARGEST_TENSOR and elements + largest <= _MOST_ELEMENTS:
            elements += largest
            nodes.append(node)
            known.update(node.outputs)
    # What only weights or sizes lead to is folded in float32 anyway, and need not be computed unless it is read here.
    varying, needed = {*graph.inputs, *graph.state_before.values()}, set[Value]()
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    for node in reversed(nodes):
        if any(x in needed or (x in varying and x.dtype.is_float) for x in node.outputs):
            needed.update((*node.inputs, *node.outputs))
    return [node for node in nodes if node.output in needed]


def _rounded(tensor: Tensor) -> Tensor:
    """As an upload rounds: what is finite stays finite."""
    within = tensor.float().clamp(-_LARGEST_BFLOAT16, _LARGEST_BFLOAT16).bfloat16().to(tensor.dtype)
    return within.where(within.isfinite() & tensor.isfinite(), tensor)


def _spoiled(graph: Graph, inputs: Sequence[Tensor], state: Mapping[str, Data]) -> set[Value]:
    """The last of the computed values, where they are far off when each step is rounded as lowering would round it."""
    digits = Digits(graph)
    nodes = _affordable(graph, digits)
    computed, last_reader = set(nodes), {x: node for node in nodes for x in node.inputs}
    given = dict(zip(graph.inputs, inputs))
    saved = {x: state[name] for name, x in graph.state_before.items()}
    exact: dict[Value, Tensor] = {}
    rough: dict[Value, Tensor] = {}
    varying, spoiled = {*given, *saved}, set()
    for node in nodes:
        for x in node.inputs:
            if x.node is None and x not in exact:
                exact[x] = rough[x] = given[x] if x in given else (x.data or saved[x]).tensor()
        is_wide = not digits.needed.isdisjoint((*node.inputs, *node.outputs))
        try:
            exact.update(zip(node.outputs, run_node(node, [exact[x] for x in node.inputs])))
            if varying.isdisjoint(node.inputs):
                rough.update((x, exact[x]) for x in node.outputs)
            else:
                varying.update(node.outputs)
                operands = [_rounded(rough[x]) if _is_rounded(x) and not is_wide else rough[x] for x in node.inputs]
                rough.update(zip(node.outputs, run_node(node, operands)))
        except InputError:  # an index out of range, which a run will report
            break
        for x in filter(_is_rounded, node.outputs):
            is_last = x in varying and not computed.issuperset(x.uses)
            if is_last and not compare("", rough[x], exact[x], _BEARABLE).passed:
                spoiled.add(x)
        for x in {*node.inputs, *node.outputs}:
            if last_reader.get(x, node) is node:
                del exact[x], rough[x]
    return spoiled


def _is_rounded(x: Value) -> bool:
    return x.dtype.is_float and x.dtype is not DType.BFLOAT16
