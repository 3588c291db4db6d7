"""Which floats need all their digits, on a device that would round them to bfloat16.

bfloat16 counts only to 256, so a timestep of 501 becomes 500, and a counter stops. Such values are found from where
they go, and followed back through cheap operators. A layer ends that: a large product, a convolution or attention.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator

from tico.ir import ops
from tico.ir.control import passed_on
from tico.ir.dtypes import DType
from tico.ir.graph import Graph, Node, Value
from tico.ir.model import Model

COMPARISONS = {ops.EQUAL, ops.NOT_EQUAL, ops.LESS, ops.LESS_EQUAL, ops.GREATER, ops.GREATER_EQUAL}
ROUNDINGS = {ops.FLOOR, ops.CEIL, ops.ROUND, ops.TRUNC, ops.FLOOR_DIV, ops.FLOOR_MOD}
ANGLES = {ops.SIN, ops.COS}
RANKINGS = {ops.ARG_MAX, ops.ARG_MIN, ops.TOPK_V2}
PRODUCTS = {ops.FULLY_CONNECTED, ops.BATCH_MATMUL}

_MOVES = {
    *(ops.RESHAPE, ops.TRANSPOSE, ops.CONCATENATION, ops.SLICE, ops.PAD, ops.MIRROR_PAD, ops.BROADCAST_TO, ops.TILE),
    *(ops.REVERSE_V2, ops.GATHER, ops.GATHER_ND, ops.GATHER_ELEMENTS, ops.DYNAMIC_UPDATE_SLICE, ops.SCATTER_ND),
    *(ops.RESIZE_NEAREST_NEIGHBOR, ops.SELECT_V2, ops.CAST, ops.RANGE, ops.DIMS, ops.CHECK),
}
_WINDOWS = {ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D, ops.RESIZE_BILINEAR}
_CHEAP = {*ops.ELEMENTWISE, *ops.REDUCTIONS, *_MOVES, *RANKINGS, *_WINDOWS, ops.CUMSUM}
_NORMALISING = {ops.LAYER_NORM, ops.RMS_NORM, ops.SOFTMAX, ops.LOG_SOFTMAX}
_MASKING = (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.SELECT_V2, ops.RESHAPE, ops.BROADCAST_TO)
_MOST_TERMS = 16
_MOST_MASK_STEPS = 5


def is_short_product(node: Node) -> bool:
    """A product with few terms, as a transform of coordinates is."""
    if node.op not in PRODUCTS:
        return False
    terms = node.inputs[0].shape[-2 if node.attrs.get("adjoint_lhs") else -1]
    return isinstance(terms, int) and terms <= _MOST_TERMS


def _needs_digits(node: Node) -> bool:
    return node.op in ROUNDINGS or node.op in ANGLES or (node.op is ops.CAST and node.output.dtype.is_integer)


def leads_to_digits(x: Value) -> bool:
    """Whether cheap operators take `x` to a rounding, an angle or an integer. For rewrites, which see no Graph."""
    pending, seen = list(x.uses), set()
    while pending:
        node = pending.pop()
        if _needs_digits(node) or node.source.needs_float32 or node.op.nests:
            return True
        if node not in seen and node.op in _CHEAP and node.output.dtype.is_float:
            seen.add(node)
            pending += node.output.uses
    return False


def _is_on_steps(x: Value) -> bool:
    """Whether it is a quantised number times its scale, which bfloat16 would move by up to a step."""
    while (move := x.made_by(ops.RESHAPE, ops.TRANSPOSE, ops.SLICE)) is not None:
        x = move.inputs[0]
    for op in (ops.MUL, ops.MINIMUM, ops.MAXIMUM):
        if (node := x.made_by(op)) is None:
            return False
        x = node.inputs[0]
    return x.made_by(ops.ROUND) is not None


def _adds_a_mild_mask(softmax: Node) -> bool:
    """Whether a mask such as -1e4 is added to its scores. In a row that is wholly masked, they still count."""
    steps, nodes = [softmax], set[Node]()
    for _ in range(_MOST_MASK_STEPS):
        steps = [step for node in steps for x in node.inputs if (step := x.made_by(*_MASKING))]
        nodes.update(steps)
    sizes = (abs(x.scalar or 0) for node in nodes for x in node.inputs if x.dtype.is_float)
    return any(node.op in (ops.ADD, ops.SUB) for node in nodes) and any(1000 <= size < 2**26 for size in sizes)


def is_cheap_graph(graph: Graph) -> bool:
    """Whether it has no layer."""
    cheap = _CHEAP | _NORMALISING
    return all(node.op in cheap or node.op.nests or is_short_product(node) for node in graph.all_nodes())


def float32_operands(node: Node) -> set[int]:
    """The places of the operands whose digits a branch or a loop needs, whatever reads its results."""
    places: set[int] = set()
    for name, graph in sorted(node.attrs.items(), reverse=True):  # a loop's condition before its body
        exact = [graph.inputs[place] for place in places]
        needed = Digits(graph, exact=exact, is_loop_body=name == "body").needed
        places.update(place for place, x in enumerate(graph.inputs) if x in needed)
    return places


class Digits:
    """The states named in `state`, and the values in `exact`, need their digits whatever this graph does with them.

    What a loop's body carries from step to step counts as state.
    """

    def __init__(
        self, graph: Graph, state: Collection[str] = (), *, exact: Iterable[Value] = (), is_loop_body: bool = False
    ) -> None:
        self._graph = graph
        self._after = dict(zip(graph.state_before.values(), graph.state_after.values()))
        carried = dict(zip(graph.inputs, graph.outputs)) if is_loop_body else {}
        self._after |= carried
        self._mildly_masked = {node for node in graph.nodes if node.op is ops.SOFTMAX and _adds_a_mild_mask(node)}
        self.behind_a_layer: set[Value] = set()
        """The values that a layer leads to. They have been rounded once already."""
        for node in graph.nodes:
            if not self.is_cheap(node) or not self.behind_a_layer.isdisjoint(node.inputs):
                self.behind_a_layer.update(node.outputs)
        self._reached: set[Value] = set()
        self._follow(x for name, x in graph.state_before.items() if name in state or self._accumulates(x))
        self._follow([*exact, *filter(self._accumulates, carried)])
        self._follow(x for node in graph.nodes for x in self._needed_by(node))
        self._follow(filter(_is_on_steps, graph.outputs))
        while self._reached and self._follow(self._held_against_each_other()):
            pass
        self.needed = {x for x in self._reached if x.dtype.is_float}
        """The floats that stay float32."""
        self.state = {name for name, x in graph.state_before.items() if x in self.needed}

    def is_cheap(self, node: Node) -> bool:
        """Behind a layer a norm is not, or the whole residual stream of a network would count."""
        if node.op in _NORMALISING:
            return self.behind_a_layer.isdisjoint(node.inputs) or node in self._mildly_masked
        if node.op.nests:
            return all(map(is_cheap_graph, node.graphs))
        return node.op in _CHEAP or is_short_product(node) or node.source.needs_float32

    def _needed_by(self, node: Node) -> Iterable[Value]:
        if node.op.nests:
            return [passed_on(node)[place] for place in float32_operands(node)]
        if node.source.needs_float32:
            return node.outputs
        if _needs_digits(node) or node in self._mildly_masked:
            return node.inputs
        decides = node.op in RANKINGS or (node.op in COMPARISONS and not _survives_rounding(node))
        return node.inputs if decides and node.output not in self.behind_a_layer else ()

    def _accumulates(self, state: Value) -> bool:
        """Whether cheap arithmetic makes the new value from the old, so that roundings would add up over the calls."""
        pending, seen = [(state, False)], set()
        while pending:
            item = value, is_computed = pending.pop()
            if item not in seen and value.dtype.is_float:
                seen.add(item)
                for node in filter(self.is_cheap, value.uses):
                    pending += [(x, is_computed or node.op not in _MOVES) for x in node.outputs]
        return (self._after[state], True) in seen

    def _follow(self, values: Iterable[Value]) -> bool:
        """Add the values and what leads to them, through conditions too. Says whether any was new."""
        pending, count = list(values), len(self._reached)
        while pending:
            x = pending.pop()
            # PyTorch itself rounds a bfloat16, and more digits would give other results.
            if x in self._reached or x.data is not None or x.dtype.is_integer or x.dtype is DType.BFLOAT16:
                continue
            if x.node is None or self.is_cheap(x.node):
                self._reached.add(x)
                pending += x.node.inputs if x.node else [self._after.get(x, x)]
        return len(self._reached) > count

    def _held_against_each_other(self) -> Iterator[Value]:
        """The operands of `floor(x) + 1 - x` or `x == x.max()`, which are wrong if just one side is rounded."""
        exact = {x for x in self._reached if x.dtype.is_float}
        for node in self._graph.nodes:
            floats = [x for x in node.inputs if x.data is None and x.dtype.is_float]
            if exact.isdisjoint(floats):
                continue
            if node.op in COMPARISONS or (node.op is ops.SUB and len(floats) == 2 and exact.issuperset(floats)):
                yield from floats
            if exact.issuperset(floats) and self.is_cheap(node) and node.op not in ANGLES:
                exact.update(node.outputs)


def _survives_rounding(comparison: Node) -> bool:
    """Whether it compares with an infinity, or an input with 0."""
    for x, other in (comparison.inputs, comparison.inputs[::-1]):
        while (move := x.made_by(ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.BROADCAST_TO)) is not None:
            x = move.inputs[0]
        if other.scalar in (math.inf, -math.inf) or (x.node is None and x.data is None and other.scalar == 0):
            return True
    return False


def float32_state(model: Model) -> frozenset[str]:
    """The states that need their digits in any entry point. All entry points share one buffer for each."""
    names: set[str] = set()
    while model.state:
        found = set().union(*(Digits(entry.graph, names).state for entry in model.entries.values()))
        if found == names:
            break
        names = found
    return frozenset(names)
