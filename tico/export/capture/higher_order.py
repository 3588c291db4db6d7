"""torch's operators that take graphs, where the second trace cannot follow them or a file has nothing like them.

Each function here has its operator's signature. The second trace calls it in the operator's place.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op

from tico.errors import ExportError
from tico.export.capture.flex_attention import flex_attention
from tico.export.state.carrying import storage_of, written_storages
from tico.support.arguments import as_tuple

_MOST_CONSTANT_ELEMENTS = 4096


def _written_places(*graphs: fx.GraphModule) -> list[int]:
    """The operands that one of the graphs changes in place."""
    places = set()
    for graph in graphs:
        written = written_storages(graph)
        for place, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            if isinstance(fake := node.meta.get("val"), Tensor) and storage_of(fake) in written:
                places.add(place)
    return sorted(places)


def _spelled_out(numbers: list[Any], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if len(numbers) <= 1:
        return torch.full(shape, numbers[0] if numbers else 0, dtype=dtype)
    return torch.stack([torch.full((), number, dtype=dtype) for number in numbers]).reshape(shape)


def _constants(module: fx.GraphModule) -> dict[Any, Tensor]:
    found = {node.target: getattr(module, str(node.target)) for node in module.graph.find_nodes(op="get_attr")}
    return {name: item for name, item in found.items() if isinstance(item, Tensor)}


@contextmanager
def constants_spelled_out(root: torch.nn.Module) -> Iterator[None]:
    """For a while, nested graphs compute what `torch.tensor` made in them. torch cannot trace such a constant again."""
    modules = [part for part in root.modules() if isinstance(part, fx.GraphModule) and part is not root]
    graphs = {module: (module.graph, module._buffers) for module in modules if _constants(module)}
    try:
        for module in graphs:
            constants, graph = _constants(module), deepcopy(module.graph)
            for node in [node for node in graph.find_nodes(op="get_attr") if node.target in constants]:
                tensor = constants[node.target]
                if tensor.numel() > _MOST_CONSTANT_ELEMENTS:
                    raise ExportError("a branch or a loop makes a large torch.tensor(). Make it outside")
                with graph.inserting_before(node):
                    arguments = tensor.flatten().tolist(), list(tensor.shape), tensor.dtype
                    node.replace_all_uses_with(graph.call_function(_spelled_out, arguments))
                graph.erase_node(node)
            module.graph, module._buffers = graph, {}
        yield
    finally:
        for module, before in graphs.items():
            module.graph, module._buffers = before


def _functional(graph: fx.GraphModule, written: Collection[int]) -> Callable[..., tuple[Any, ...]]:
    """The graph on copies of the operands that are written, which follow its own results."""

    def run(*operands: Any) -> tuple[Any, ...]:
        given = [x.clone() if place in written else x for place, x in enumerate(operands)]
        return *as_tuple(fx.Interpreter(graph).run(*given)), *(given[place] for place in written)

    return run


def _write_back(operands: Sequence[Tensor], written: Sequence[int], results: Sequence[Any]) -> tuple[Any, ...]:
    count = len(results) - len(written)
    for place, new in zip(written, results[count:]):
        operands[place].copy_(new)
    return tuple(results[:count])


def cond(predicate: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Any]) -> Any:
    """A buffer that a branch changes becomes one more result."""
    written = _written_places(then, otherwise)
    results = cond_op(predicate, _functional(then, written), _functional(otherwise, written), tuple(operands))
    return _write_back(operands, written, results)


def while_loop(condition: fx.GraphModule, body: fx.GraphModule, carried: Any, shared: Any, **_: Any) -> Any:
    """A buffer that the body changes is carried too."""
    operands, count = [*carried, *shared], len(carried)
    written = _written_places(body)
    if _written_places(condition) or any(place < count for place in written):
        raise ExportError("a loop changes a carried tensor in place, or its condition changes one. Change a clone()")
    order = [*range(count), *written, *(place for place in range(count, len(operands)) if place not in written)]

    def reordered(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: function(*(given[order.index(place)] for place in range(len(order))))

    given, count = tuple(operands[place] for place in order), count + len(written)
    functions = reordered(lambda *each: fx.Interpreter(condition).run(*each)), reordered(_functional(body, written))
    return _write_back(operands, written, while_loop_op(*functions, given[:count], given[count:]))


def _steps(tensors: Sequence[Tensor]) -> range:
    if not isinstance(count := tensors[0].shape[0], int):
        raise ExportError("map and scan are unrolled, so their length must be fixed. Use torch.while_loop")
    return range(count)


def map_impl(body: fx.GraphModule, mapped: Sequence[Tensor], shared: Sequence[Any]) -> Any:
    rows = [fx.Interpreter(body).run(*(x[step] for x in mapped), *shared) for step in _steps(mapped)]
    return [torch.stack(column) for column in zip(*rows)]


def scan(body: fx.GraphModule, carried: Any, scanned: Sequence[Tensor], additional_inputs: Any, **_: Any) -> Any:
    rows = []
    for step in _steps(scanned):
        results = fx.Interpreter(body).run(*carried, *(x[step] for x in scanned), *additional_inputs)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(torch.stack(column) for column in zip(*rows))]


_ALWAYS: dict[str, Callable[..., Any]] = {"flex_attention": flex_attention, "map_impl": map_impl, "scan": scan}
_IF_WRITING: dict[str, Callable[..., Any]] = {"cond": cond, "while_loop": while_loop}


def stand_in_for(node: fx.Node) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None:
    """The function, args and kwargs that replace the call, if any. torch takes no graph as a function's argument."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return None
    name, module = node.target.name(), node.graph.owning_module
    graphs = {x: getattr(module, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr"}
    graphs = {x: graph for x, graph in graphs.items() if isinstance(graph, fx.GraphModule)}
    function = _IF_WRITING[name] if name in _IF_WRITING and _written_places(*graphs.values()) else _ALWAYS.get(name)
    if function is None:
        return None
    operands, call = [x for x in node.all_input_nodes if x not in graphs], (node.args, node.kwargs)

    def stand_in(*given: Any) -> Any:
        args, kwargs = fx.map_arg(call, (graphs | dict(zip(operands, given))).__getitem__)
        return function(*args, **kwargs)

    return stand_in, tuple(operands), {}
