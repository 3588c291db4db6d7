"""Decomposing a program node by node, which is much faster than torch's `run_decompositions`, a second trace."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from tico.export.capture.in_place import InPlaceWrites, NeedsSecondTrace, out_of_place
from tico.export.capture.recording import record
from tico.export.registry import ATEN_DECOMPOSITIONS, CONVERTERS, aten
from tico.passes.core.editing import writes_in_place
from tico.passes.remove_nop import READ_MEMORY, VIEWS

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_NEED_STRIDES = {*READ_MEMORY, aten.resize.default, aten.resize_as.default}


def is_ready(node: fx.Node) -> bool:
    """Whether the importer takes this node as it is."""
    if node.op != "call_function":
        return node.op in ("placeholder", "output")
    if isinstance(node.target, torch._ops.OperatorBase):
        return node.target in CONVERTERS and not writes_in_place(node)
    return node.target is getitem or isinstance(node.meta.get("val"), _NUMBERS)


@cache
def _torch_decompositions() -> dict[Any, Callable[..., Any]]:
    """An export's default table but for the composite operators, which take long to list."""
    return torch._decomp._core_aten_decompositions_post_autograd()


def _decomposition(operator: Any) -> Callable[..., Any]:
    if not isinstance(operator, torch._ops.OpOverload):
        raise NeedsSecondTrace(f"{operator} is no operator")
    return ATEN_DECOMPOSITIONS.get(operator) or _torch_decompositions().get(operator) or operator.decompose


def _wrapped(node: fx.Node) -> Sequence[Any] | None:
    """The body and the operands of a `with` block that changes no result."""
    name = getattr(node.target, "__name__", None)
    if name == "wrap_with_set_grad_enabled":
        return node.args[1:]
    return node.args[4:] if name == "wrap_with_autocast" and not node.args[2] else None


def _described(item: Any, *, strides: bool = True) -> str:
    """The types and strides of the tensors in `item`. It is text, so that comparing two adds no guard on a size."""

    def one(part: Any) -> Any:
        fake = part.meta.get("val") if isinstance(part, fx.Node) else part
        if not isinstance(fake, Tensor):
            return fake
        return fake.dtype, fake.shape, fake.device, strides and (fake.stride(), fake.storage_offset())

    return repr(fx.node.map_aggregate(list(item) if isinstance(item, list | tuple) else item, one))


class _Rebuilder:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._recorded: dict[Any, fx.Graph] = {}
        self._strides_changed = False
        """Whether a decomposition has given a result other strides than it had in the capture."""

    def inline(self, graph: fx.Graph, operands: Sequence[Any], caller: fx.Node | None = None) -> Any:
        """Append what `graph` computes, and return its results. New calls count as coming from `caller`'s line."""
        writes, given = InPlaceWrites(), iter(operands)
        made: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            writes.visit(node, writes_in_place(node))
            if node.op == "placeholder":
                made[node] = next(given)
            elif node.op == "get_attr":
                made[node] = getattr(graph.owning_module, str(node.target)).graph
            elif node.op != "output":
                made[node] = self._call(node, made, caller)
        return fx.map_arg(node.args[0], made.__getitem__)

    def _call(self, node: fx.Node, made: dict[fx.Node, Any], caller: fx.Node | None) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
        if node.target is getitem and isinstance(args[0], list | tuple):
            return getitem(*args)  # type: ignore[call-overload]
        if node.target in _NEED_STRIDES:
            raise NeedsSecondTrace(f"{node} depends on how tensors lie in memory")
        if is_ready(node):
            target = aten.reshape.default if self._strides_changed and node.target in VIEWS else node.target
            new = self.graph.create_node(node.op, target, args, kwargs, (caller or node).name)
            new.meta = {**caller.meta, "val": node.meta["val"]} if caller else dict(node.meta)
            return new
        if wrapped := _wrapped(node):
            body, *operands = fx.map_arg(wrapped, made.__getitem__)
            return self.inline(body, operands)
        results = self.inline(self._expansion(node), [made[x] for x in node.all_input_nodes], caller or node)
        if _described(results, strides=False) != _described(node.meta["val"], strides=False):
            raise NeedsSecondTrace(f"the decomposition of {node} gives other types")
        self._strides_changed |= _described(results) != _described(node.meta["val"])
        return results

    def _expansion(self, node: fx.Node) -> fx.Graph:
        places = {operand: place for place, operand in enumerate(node.all_input_nodes)}
        pattern = fx.map_arg((node.args, node.kwargs), lambda operand: f"%{places[operand]}")
        key = node.target, repr(pattern), _described(node.all_input_nodes)
        if key not in self._recorded:
            function = out_of_place(node.target) if writes_in_place(node) else _decomposition(node.target)
            self._recorded[key] = record(function, node)
        return self._recorded[key]


def fast_decompose(program: ExportedProgram) -> ExportedProgram:
    """A new, functional program whose operators all have converters. `program` comes straight from a capture.

    Raises NeedsSecondTrace where that takes more than replacing single nodes.
    """
    if torch.is_autocast_enabled("cpu"):
        raise NeedsSecondTrace("autocast is on")
    module = fx.GraphModule(torch.nn.Module(), fx.Graph())  # its code is generated later, if a pass needs it
    graph, placeholders = module.graph, program.graph.find_nodes(op="placeholder")
    inputs = [graph.node_copy(node) for node in placeholders]
    for new, old in zip(inputs, placeholders):
        new.name = old.name  # the signature has it, and fx renames one such as `input`
    results = _Rebuilder(graph).inline(program.graph, inputs)
    graph.output(tuple(results))
    graph.eliminate_dead_code()

    twin, signature = copy.copy(program), program.graph_signature
    specs = [
        replace(spec, arg=replace(spec.arg, name=result.name) if isinstance(result, fx.Node) else spec.arg)
        for spec, result in zip(signature.output_specs, results, strict=True)
    ]
    twin._graph_signature = replace(signature, input_specs=list(signature.input_specs), output_specs=specs)
    twin._graph_module = module
    module.meta.update(program.graph_module.meta)
    return twin
