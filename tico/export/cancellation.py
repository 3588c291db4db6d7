"""Finds, on the example, arithmetic that bfloat16 would spoil although no operator shows it, as offsets that cancel.

The work has a budget, so a model's size adds little time or memory. Of a large one, only what lies before the first
layer is computed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tico.comparison.compare import Tolerance, compare
from tico.errors import InputError
from tico.ir import Data, DType, Entry, Graph, GraphError, Node, Value, ops
from tico.ir.digits import Digits
from tico.kernels import run_node
from tico.rewrites.constants.fold_scale_and_shift import CHANNEL_AXIS
from tico.runtime.inputs import as_tensor, sizes_of
from tico.runtime.structure import bind

_LARGEST_TENSOR, _MOST_ELEMENTS = 1 << 23, 1 << 26
_PRODUCTS_PER_ELEMENT = 256
"""This many multiplications in a layer take about as long as rounding and computing one element."""
_BEARABLE = Tolerance(max_error=0.04, rel_l2=0.02, min_pcc=-1)
"""About ten roundings' worth."""
_LARGEST_BFLOAT16 = torch.finfo(torch.bfloat16).max


def mark_cancellation(entry: Entry, state: Mapping[str, Data], example: Any) -> None:
    """Set `needs_float32` in the source of each such node. `example` is (args, kwargs), or None."""
    _mark_unseen(entry.graph)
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
    digits = Digits(graph)
    with torch.no_grad():
        spoiled = _spoiled(graph, digits, inputs, state)
    for original, node in zip(reversed(entry.graph.nodes), reversed(graph.nodes), strict=True):
        if not spoiled.isdisjoint(node.outputs) and digits.is_cheap(node):
            original.source = replace(original.source, needs_float32=True)
            spoiled.update(x for x in node.inputs if x.dtype.is_float)


def _mark_unseen(graph: Graph, is_nested: bool = False) -> None:
    """The example does not show every branch, and a loop may not end on it. So there, what may cancel is marked."""
    if not is_nested and not any(node.op.nests for node in graph.nodes):
        return
    behind_a_layer, unseen = Digits(graph).behind_a_layer, set(graph.inputs if is_nested else ())
    for node in graph.nodes:
        for nested in node.graphs:
            _mark_unseen(nested, is_nested=True)
        if node.op.nests or not unseen.isdisjoint(node.inputs):
            unseen.update(node.outputs)
            if _may_cancel(node) and node.output not in behind_a_layer:
                node.source = replace(node.source, needs_float32=True)


def _size(node: Node) -> int:
    """The elements of its largest tensor, or what a layer's multiplications come to."""
    products = 0
    if node.op is ops.ATTENTION:
        products = int(node.output.numel) * node.inputs[1].static_shape[2] * 8  # with the softmax of each score
    elif node.op is ops.BATCH_MATMUL:
        products = int(node.output.numel) * node.inputs[0].static_shape[-2 if node.attrs["adjoint_lhs"] else -1]
    elif node.op is ops.RECURRENT:
        products = int(node.inputs[0].numel) * node.output.static_shape[2] * 2
    elif node.op in CHANNEL_AXIS:
        products = math.prod(node.output.static_shape[:-1]) * int(node.inputs[1].numel)
    return max(products // _PRODUCTS_PER_ELEMENT, *(int(x.numel) for x in (*node.inputs, *node.outputs)))


def _may_cancel(node: Node) -> bool:
    is_shift = node.op is ops.ADD and any(abs(x.scalar or 0) >= 16 for x in node.inputs)
    return node.output.dtype.is_float and (node.op is ops.SUB or is_shift)


def _affordable(graph: Graph, digits: Digits) -> list[Node]:
    """Layers are computed only if something behind them may cancel, and the whole graph is within the budget."""
    is_suspect = any(_may_cancel(node) for node in graph.nodes if node.output in digits.behind_a_layer)
    left_out = set() if is_suspect and sum(map(_size, graph.nodes)) <= _MOST_ELEMENTS else digits.behind_a_layer
    nodes, elements = [], 0
    known = {*graph.inputs, *graph.state_before.values(), *graph.constants()}
    for node in graph.nodes:
        if node.op.nests or node.output in left_out or not known.issuperset(node.inputs):
            continue
        largest = _size(node)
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


def _spoiled(graph: Graph, digits: Digits, inputs: Sequence[Tensor], state: Mapping[str, Data]) -> set[Value]:
    """The ends of cheap arithmetic, where they are far off when each step is rounded as lowering would round it."""
    nodes = _affordable(graph, digits)
    cheap, last_reader = set(filter(digits.is_cheap, nodes)), {x: node for node in nodes for x in node.inputs}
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
            elif node not in cheap:  # float32 around a layer would not take its error away, so both sides share that
                varying.update(node.outputs)
                for x in node.outputs:
                    exact[x] = rough[x] = _rounded(exact[x]) if _is_rounded(x) else exact[x]
            else:
                varying.update(node.outputs)
                operands = [_rounded(rough[x]) if _is_rounded(x) and not is_wide else rough[x] for x in node.inputs]
                rough.update(zip(node.outputs, run_node(node, operands)))
        except InputError:  # an index out of range, which a run will report
            break
        for x in filter(_is_rounded, node.outputs):
            is_last = x in varying and not cheap.issuperset(x.uses)
            if is_last and not compare("", rough[x], exact[x], _BEARABLE).passed:
                spoiled.add(x)
        for x in {*node.inputs, *node.outputs}:
            if last_reader.get(x, node) is node:
                del exact[x], rough[x]
    return spoiled


def _is_rounded(x: Value) -> bool:
    return x.dtype.is_float and x.dtype is not DType.BFLOAT16
