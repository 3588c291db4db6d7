import math
from dataclasses import dataclass
from operator import getitem
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tico.passes.base import PassBase, PassResult, registry
from tico.passes.core.editing import arguments, aten, calls, example, finish, insert, is_functional, replace
from tico.passes.core.experts_ops import EXPERTS_IN, EXPERTS_OUT

_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_CASTS = (aten.to.dtype, aten._to_copy.default)
_KEEP_ZEROS = (aten.silu.default, aten.gelu.default, aten.relu.default, aten.tanh.default)
_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)


class _NoMatch(Exception):
    pass


def _expect(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _call_behind(node: Any, *targets: Any) -> Any:
    """The call that `node` is, or is a reshape of."""
    while getattr(node, "target", None) in _RESHAPES:
        node = node.args[0]
    _expect(getattr(node, "target", None) in targets)
    return node


def _operands(node: Any, *targets: Any) -> list[Any]:
    return arguments(_call_behind(node, *targets))


def _has_shape(node: fx.Node, *sizes: Any) -> bool:
    shape = example(node).shape
    return len(shape) == len(sizes) and all(statically_known_true(a == b) for a, b in zip(shape, sizes))


@dataclass
class _Mixture:
    tokens: fx.Node
    choices: fx.Node
    chosen: fx.Node
    scoring: list[fx.Node]
    """The casts and the sigmoid that make scores of `chosen`, in order."""
    first: fx.Node
    gate: list[fx.Node]
    last: fx.Node


def _gate(rows: Any, nodes: dict[fx.Node, set[fx.Node]]) -> set[fx.Node]:
    """Collect, in order, nodes that keep each row by itself and a row of zeros so. Returns the products before them."""
    target = getattr(rows, "target", None)
    if target is aten.bmm.default:
        return {rows}
    if target in _SPLITS:
        _expect(arguments(rows)[2] == -1)
    else:
        _expect(target in (*_KEEP_ZEROS, aten.mul.Tensor, getitem))
    if rows not in nodes:
        nodes[rows] = set[fx.Node]().union(*(_gate(operand, nodes) for operand in rows.all_input_nodes))
    return nodes[rows]


def _scoring(scores: Any) -> tuple[fx.Node, fx.Node, list[fx.Node]]:
    """For sigmoid(scatter(-inf, choices, chosen)), which is 0 but at a token's top k."""
    steps: list[fx.Node] = []
    while scores.target in (*_CASTS, aten.sigmoid.default):
        steps.insert(0, scores)
        scores = scores.args[0]
    _expect(scores.target is aten.scatter.src and sum(step.target is aten.sigmoid.default for step in steps) == 1)
    _expect(all(example(step).is_floating_point() for step in steps))
    hidden, dim, choices, chosen = arguments(scores)
    _expect(dim in (1, -1) and _operands(hidden, aten.full_like.default, aten.full.default)[1] == -math.inf)
    _expect(choices.target is getitem and _operands(choices.args[0], aten.topk.default)[2] in (1, -1))  # none twice
    _expect(choices.args[1] == 1 and example(scores).ndim == 2 and _has_shape(chosen, *example(choices).shape))
    _expect(statically_known_true(example(chosen).shape[0] == example(scores).shape[0]))
    return choices, chosen, steps


def _mixture(total: fx.Node) -> _Mixture:
    summed, dims, keeps_dims = arguments(total)[:3]
    _expect(dims == [0] and not keeps_dims and total.kwargs.get("dtype") is None)
    rows, last_weights = arguments(last := _call_behind(summed, aten.bmm.default))
    gate: dict[fx.Node, set[fx.Node]] = {}
    first, *others = _gate(rows, gate)
    _expect(not others and last_weights.op == arguments(first)[1].op == "placeholder")
    stacked = arguments(first)[0]
    copies, column = _operands(stacked, aten.mul.Tensor)
    _expect(getattr(copies, "target", None) is aten.repeat.default)
    (tokens, repeats), (scores, *swapped) = arguments(copies), _operands(column, aten.transpose.int)
    experts, count, width = example(stacked).shape
    _expect(
        isinstance(experts, int)
        and repeats == [experts, 1]
        and sorted(swapped) == [0, 1]
        and _has_shape(column, experts * count, 1)
    )
    _expect(_has_shape(tokens, count, width) and _has_shape(scores, count, experts))
    _expect(_has_shape(summed, experts, count, example(last_weights).shape[2]))
    return _Mixture(tokens, *_scoring(scores), first, list(gate), last)


def _sparsely(found: _Mixture) -> fx.Node:
    """Each choice counts as a token of its own, since its score scales the experts' input."""

    def call(target: Any, *args: Any) -> fx.Node:
        return insert(last, target, *args)

    last, scores, count = found.last, found.chosen, example(found.choices).shape[1]
    for step in found.scoring:
        scores = insert(last, step.target, scores, *step.args[1:], **step.kwargs)  # type: ignore[arg-type]
    scaled = call(
        aten.mul.Tensor, call(aten.unsqueeze.default, found.tokens, 1), call(aten.unsqueeze.default, scores, 2)
    )
    rows = call(aten.reshape.default, scaled, [-1, example(scaled).shape[2]])
    choices = call(aten.reshape.default, found.choices, [-1, 1])
    made = {found.first: call(EXPERTS_IN, rows, choices, found.first.args[1], None, True)}
    for node in found.gate:
        made[node] = insert(last, node.target, *fx.map_arg(node.args, made.__getitem__), **node.kwargs)  # type: ignore[arg-type,misc]
    ones = insert(last, aten.ones_like.default, choices, dtype=example(rows).dtype)
    result = call(EXPERTS_OUT, made[last.all_input_nodes[0]], choices, ones, last.args[1], None, True)
    return call(aten.sum.dim_IntList, call(aten.reshape.default, result, [-1, count, example(result).shape[1]]), [1])


@registry.register
class SkipUnchosenExperts(PassBase):
    """Find a mixture such as Llama 4's, which gives each token to all experts, times a score that is mostly 0.

    Before: y = sum(bmm(gate(bmm(repeat(x) * sigmoid(scatter(-inf, choices, top)), w1)), w2), 0)
    After:  y = experts_out(gate(experts_in(x * sigmoid(top), choices, w1)), choices, 1, w2)
    """

    def call(self, exported_program: ExportedProgram) -> PassResult:
        replacements = {}
        for total in calls(exported_program, [aten.sum.dim_IntList]):
            try:
                found = _mixture(total)
            except _NoMatch:
                continue
            if is_functional(exported_program):
                replacements[total] = _sparsely(found)
        replace(exported_program, replacements)
        return finish(exported_program, bool(replacements))
