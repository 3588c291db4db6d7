"""A model's layers, and an estimate of what each cheaper precision of one would do to its outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tico.devices.ttnn.emulator.formats import rounded
from tico.errors import TicoError
from tico.ir import Builder, Data, Graph, Model, Node, Value, ops, rewrite, rewrites
from tico.ir.decompositions import decompose
from tico.kernels import run_node
from tico.lowering.fusion import fuse
from tico.lowering.select.formats import WEIGHT_FORMATS
from tico.lowering.select.overrides import PRODUCTS, Owners
from tico.program.gelu_table import gelu_from_table
from tico.rewrites.patterns.attention import fuse_attention
from tico.rewrites.patterns.gelu import fuse_gelu
from tico.runtime.inputs import graph_for, sizes_of

SMALLER = ("bfp8", "bfp4")
PASSES, TABLE = "fewer passes", "GELU's table"
_CAUSES = (*SMALLER, PASSES, TABLE)
_CUT_BIT = 0.003
"""The share of an activation that goes with its last bit, on average."""
_ROUGH_EXP = 0.01
"""The relative error of attention's result in `fast`."""


@dataclass
class Group:
    """Modules that get one format, because fusion makes one matrix of their weights."""

    modules: set[str]
    elements: int
    harm: dict[str, float]
    """For each smaller format and each shortcut, the squared relative error that it may add to the outputs."""


class _Matrix:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.group = Group({node.source.module}, int(node.inputs[1].numel), dict.fromkeys(_CAUSES, 0.0))
        numbers = _in_rows(node, _constant(node.inputs[1]))
        self._norm = numbers.norm().item() or 1.0
        self._errors = {name: (rounded(numbers, WEIGHT_FORMATS[name]) - numbers).bfloat16() for name in SMALLER}

    def weigh(self, slope: Tensor | None) -> None:
        """Keep the worst harm, taking rounding errors as independent. Without a slope, all numbers count alike."""
        shrunk = _CUT_BIT**2 if slope is None else _harm(slope * _constant(self.node.inputs[1]) * _CUT_BIT)
        self.group.harm[PASSES] = max(self.group.harm[PASSES], shrunk)
        slope = torch.tensor([1 / self._norm]) if slope is None else _in_rows(self.node, slope)
        for name, error in self._errors.items():
            harm = (error * slope).nan_to_num_(0, 0, 0).norm().item() ** 2
            self.group.harm[name] = max(self.group.harm[name], harm)


@rewrites(ops.EXPERTS_IN, ops.EXPERTS_OUT)
def _as_products(g: Builder, node: Node) -> Sequence[Value] | None:
    """So that experts are weighed as other matrices are, and have gradients."""
    return decompose(g, node)


def groups_of(model: Model, samples: Sequence[Sequence[Tensor]]) -> list[Group]:
    matrices: dict[Hashable, _Matrix] = {}
    shortcuts: dict[tuple[str, str], float] = defaultdict(float)
    for seed, inputs in enumerate(samples):
        graph = graph_for(model.main, sizes_of(model.main, inputs))
        rewrite(graph, [_as_products, fuse_gelu, fuse_attention])
        owners = Owners(graph)
        products = {node: _identity(node) for node in graph.nodes if node.op in PRODUCTS and _is_matrix(node.inputs[1])}
        slopes, harms = _slopes(graph, model.state, inputs, products, seed)
        shortcuts |= {key: max(harm, shortcuts[key]) for key, harm in harms.items()}
        for key, node in {key: node for node, key in products.items()}.items():
            if key not in matrices:
                matrices[key] = _Matrix(node)
            matrices[key].weigh(slopes.pop(key, None))
    groups: dict[str, Group] = defaultdict(lambda: Group(set(), 0, dict.fromkeys(_CAUSES, 0.0)))
    for matrix in matrices.values():
        _add(groups[matrix.node.source.module], matrix.group)
    for (module, cause), harm in shortcuts.items():
        groups[module].modules.add(module)
        groups[module].harm[cause] += harm
    fuse(graph, "bf16")
    for node in graph.nodes:
        first, *others = sorted(owners.of(node.inputs[1]) & set(groups) if len(node.inputs) > 1 else ()) or [""]
        for other in others:
            if groups[other] is not groups[first]:
                _add(groups[first], groups[other])
                groups.update(dict.fromkeys(groups[other].modules, groups[first]))
    return list({id(group): group for group in groups.values()}.values())


def _is_matrix(weight: Value) -> bool:
    return weight.data is not None and weight.dtype.is_float and weight.rank > 1


def _identity(product: Node) -> Hashable:
    """A key for a layer that is equal wherever it runs, in the graphs of other sizes too."""
    data = product.inputs[1].data
    assert data is not None
    return product.source.module, data.key, data.shape


def _add(group: Group, other: Group) -> None:
    group.modules |= other.modules
    group.elements += other.elements
    group.harm = {name: group.harm[name] + other.harm[name] for name in _CAUSES}


def _constant(value: Value) -> Tensor:
    assert value.data is not None
    return value.data.tensor()


def _slopes(
    graph: Graph, state: Mapping[str, Data], inputs: Sequence[Tensor], products: Mapping[Node, Hashable], seed: int
) -> tuple[dict[Hashable, Tensor], dict[tuple[str, str], float]]:
    """The gradient at each weight of a random projection of the outputs, each scaled to norm 1 about its mean.

    Its square is, on average, how much a change of that one number moves the outputs. The gradients at the
    results of GELU and attention give the harm of their shortcuts, by module and cause.
    """
    with torch.inference_mode(False), torch.enable_grad():
        known = dict(zip(graph.inputs, (tensor.clone() for tensor in inputs)))
        known |= {value: state[name].tensor() for name, value in graph.state_before.items()}
        leaves = {key: _constant(node.inputs[1]).detach().requires_grad_() for node, key in products.items()}
        try:
            for node in graph.nodes:
                operands = [known[x] if x in known else _constant(x) for x in node.inputs]
                if node in products:
                    operands[1] = leaves[products[node]]
                known.update(zip(node.outputs, run_node(node, operands)))
            outputs = [known[x] for x in graph.outputs if x in known and known[x].requires_grad]
            rough = {node: key for node in graph.nodes if (key := _shortcut(node)) and known[node.output].requires_grad}
            wanted = [*leaves.values(), *(known[node.output] for node in rough)]
            found = torch.autograd.grad(_projection(outputs, seed), wanted, allow_unused=True)
        except (RuntimeError, TicoError):
            return {}, {}  # Not every kernel has a gradient. The search still measures what it chooses.
    harms: dict[tuple[str, str], float] = defaultdict(float)
    for (node, key), slope in zip(rough.items(), found[len(leaves) :]):
        result = known[node.output].detach().float()
        if slope is not None and node.op is ops.GELU:
            harms[key] += _harm(slope * (gelu_from_table(known[node.inputs[0]].detach().float()) - result))
        elif slope is not None:
            harms[key] += (slope * result * _ROUGH_EXP).nan_to_num_(0, 0, 0).norm().item() ** 2
    return {key: slope for key, slope in zip(leaves, found) if slope is not None}, harms


def _shortcut(node: Node) -> tuple[str, str] | None:
    """The module whose precision decides how the node is computed, and what `fast` may do to it."""
    if node.op is ops.ATTENTION:
        return node.source.module, PASSES
    maker = node.inputs[0].node if node.op is ops.GELU else None
    while maker is not None and maker.op is ops.RESHAPE:
        maker = maker.inputs[0].node
    return (maker.source.module, TABLE) if maker is not None and maker.op in PRODUCTS else None


def _harm(shares: Tensor) -> float:
    """Of errors that all have the same cause, and so may add up within a channel, or over all of them."""
    channels = torch.atleast_2d(shares).nan_to_num(0, 0, 0).flatten(0, -2).sum(0)
    return max(channels.norm().item(), abs(channels.sum().item())) ** 2


def _projection(outputs: Iterable[Tensor], seed: int) -> Tensor:
    generator, total = torch.Generator().manual_seed(seed), torch.zeros(())
    for output in outputs:
        finite = output[output.isfinite()].float()
        spread = (finite - finite.mean()).norm().item() or finite.norm().item() or 1.0
        total = total + finite @ torch.randn(finite.shape, generator=generator) / spread
    return total


def _in_rows(node: Node, weight: Tensor) -> Tensor:
    """The weight with its output channels last, as on the device, where neighbours along them share an exponent."""
    if node.op is ops.BATCH_MATMUL:
        axis = -2 if node.attrs["adjoint_rhs"] else -1
    else:
        axis = -1 if node.op is ops.CONV_3D else 0
    return weight.movedim(axis, -1).float().contiguous()
