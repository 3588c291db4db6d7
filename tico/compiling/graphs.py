"""Dynamo's graphs: noting what is known of their nodes, and cutting them around the nodes that stay in PyTorch."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from tico.export.registry import Refusals

_FACTS, _MARK = "tico_facts", "tico_node"
_MODES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode")
_NO_CALLS = ("placeholder", "get_attr", "output")


class Facts(NamedTuple):
    """What Dynamo's fake value says of a node. It is noted at once, since the fakes do not outlive the compilation."""

    is_tensor: bool = False
    storage: int | None = None
    is_written: bool = False
    """Whether the graph changes its memory in place."""
    is_weight: bool = False
    needs_gradient: bool = False
    sizes: tuple[str | None, ...] = ()
    """The expression of each dynamic dimension, or of a dynamic integer."""


def facts_of(node: fx.Node) -> Facts:
    return node.meta.get(_FACTS, Facts())


def _expression(size: Any) -> str | None:
    return str(size) if isinstance(size, torch.SymInt) and not size.node.expr.is_number else None


def _writes(node: fx.Node) -> list[fx.Node]:
    """The operands that a call may change, by its name. Tensors of inference mode have no version that would tell."""
    name = str(getattr(node.target, "__name__", node.target))
    is_operator = getattr(node.target, "__module__", "") == "_operator" and (name == "setitem" or name[0] == "i")
    is_named_so = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__setitem"))
    if is_operator or is_named_so or node.kwargs.get("inplace") is True:
        return node.all_input_nodes[:1]
    return node.all_input_nodes if "out" in node.kwargs else []


def _storage(node: fx.Node) -> int | None:
    fake = node.meta.get("example_value")
    return fake.untyped_storage()._cdata if isinstance(fake, Tensor) and fake.layout is torch.strided else None


def prepare(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """Note the facts on each node, and mark it so that a refusal can be traced back to it."""
    nodes = list(module.graph.nodes)
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    written = {_storage(x) for node in nodes if node.op not in _NO_CALLS for x in _writes(node)}
    for node in nodes:
        fake, storage = node.meta.get("example_value"), _storage(node)
        facts = Facts(sizes=(_expression(fake),))
        if isinstance(fake, Tensor):
            is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") is not None
            is_weight = node in given and (is_static or isinstance(given[node], nn.Parameter))
            sizes = tuple(map(_expression, fake.shape))
            is_written = storage in written or (not fake.is_inference() and fake._version > 0)
            facts = Facts(True, storage, is_written, is_weight, fake.requires_grad, sizes)
        node.meta[_FACTS], node.meta["custom"] = facts, {**node.meta.get("custom", {}), _MARK: node.name}
        # What a device returns is contiguous, so a view that relies on other strides would fail.
        if node.op == "call_method" and node.target == "view" and not facts.is_written:
            is_cast = any(isinstance(item, torch.dtype) for item in (*node.args, *node.kwargs.values()))
            node.target = "view" if is_cast or node.kwargs else "reshape"
    module.recompile()
    return module


def refused_nodes(module: fx.GraphModule, error: Exception) -> dict[fx.Node, str]:
    """The nodes that an export has refused, with the reasons. Empty if it failed in another way."""
    nodes = {node.meta["custom"][_MARK]: node for node in module.graph.nodes if node.op not in _NO_CALLS}
    refused = error.nodes if isinstance(error, Refusals) else []
    marks = ((node.meta.get("custom", {}).get(_MARK), reason) for node, reason in refused)
    return {nodes[mark]: reason for mark, reason in marks if mark in nodes}


def copy_node(graph: fx.Graph, node: fx.Node, known: dict[fx.Node, Any]) -> None:
    known[node] = new = graph.node_copy(node, known.__getitem__)
    new.meta = {key: node.meta[key] for key in (_FACTS, "custom", "stack_trace") if key in node.meta}


def _runs(graph: fx.Graph, eager: Collection[fx.Node]) -> list[list[fx.Node]]:
    """The stretches of calls between the eager ones. Nothing is reordered, since any call may have an effect."""
    calls = (node for node in graph.nodes if node.op not in _NO_CALLS)
    return [list(run) for is_eager, run in groupby(calls, eager.__contains__) if not is_eager]


def _edges(run: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    inside = set(run)
    inputs = dict.fromkeys(x for node in run for x in node.all_input_nodes if x not in inside)
    return list(inputs), [node for node in run if not inside.issuperset(node.users)]


def cannot_leave(graph: fx.Graph, eager: Collection[fx.Node] = ()) -> set[fx.Node]:
    """The results that a device cannot hand back: what is no tensor, and views that someone may write through."""
    found = set()
    for inputs, results in map(_edges, _runs(graph, eager)):
        holders = Counter(facts_of(node).storage for node in inputs)
        for node in results:
            facts = facts_of(node)
            may_be_written = facts.is_written or any(user.op == "output" for user in node.users)
            if not facts.is_tensor or (may_be_written and holders[facts.storage]):
                found.add(node)
            holders[facts.storage] += may_be_written
    return found


def _part(run: Sequence[fx.Node]) -> fx.GraphModule:
    (inputs, results), graph = _edges(run), fx.Graph()
    known: dict[fx.Node, Any] = {node: graph.placeholder(node.name) for node in inputs}
    for old, new in known.items():
        new.meta[_FACTS] = facts_of(old)
    for node in run:
        copy_node(graph, node, known)
    graph.output(tuple(known[node] for node in results))
    return fx.GraphModule(nn.Module(), graph)


def split(
    module: fx.GraphModule, eager: Collection[fx.Node], piece: Callable[[fx.GraphModule], nn.Module]
) -> fx.GraphModule:
    """A module that makes the `eager` calls itself, and calls a `piece` for each stretch of the others."""
    eager = {*eager}
    if eager:  # an export takes such a mode in, and the eager calls inside it would lose it
        eager.update(node for node in module.graph.nodes if getattr(node.target, "__name__", "") in _MODES)
    while more := cannot_leave(module.graph, eager):
        eager |= more
    runs = {run[-1]: run for run in _runs(module.graph, eager)}
    graph, known, parts = fx.Graph(), dict[fx.Node, Any](), dict[str, Any]()
    for node in module.graph.nodes:
        if node in runs:
            inputs, results = _edges(runs[node])
            parts[name := f"piece_{len(parts)}"] = piece(_part(runs[node]))
            made = fx.Proxy(graph.call_module(name, tuple(known[x] for x in inputs)))
            known.update((result, made[place].node) for place, result in enumerate(results))  # type: ignore[index]
        elif node in eager or node.op in _NO_CALLS:
            copy_node(graph, node, known)
            if node.op in ("get_attr", "call_module"):
                parts[str(node.target)] = attrgetter(str(node.target))(module)
    return fx.GraphModule(parts, graph)
