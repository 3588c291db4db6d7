"""What the passes share for reading and editing an ExportedProgram."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind

from tico.passes.base import PassResult

aten = torch.ops.aten

_MOST_CONSTANT_ELEMENTS = 1 << 20

needs_code = ContextVar("needs_code", default=True)
"""Whether anyone may call the program. An export reads only its graph, and generating the code takes long."""


def calls(program: ExportedProgram, targets: Iterable[Any]) -> list[fx.Node]:
    wanted = set(targets)
    return [node for node in program.graph.nodes if node.op == "call_function" and node.target in wanted]


def arguments(node: fx.Node) -> list[Any]:
    """Every argument of an ATen call in the schema's order, with defaults filled in."""
    schema: Any = node.target._schema  # type: ignore[union-attr]
    rest = schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def example(item: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for."""
    return item.meta["val"] if isinstance(item, fx.Node) else item


def static_shape(node: fx.Node) -> tuple[int, ...] | None:
    shape = tuple(example(node).shape)
    return shape if all(isinstance(dim, int) for dim in shape) else None


_NORMS_WITH_STATISTICS = (aten.batch_norm.default, aten.instance_norm.default, aten.native_batch_norm.default)


def writes_in_place(node: fx.Node) -> bool:
    if node.target in _NORMS_WITH_STATISTICS:  # in training they update them, which their schemas do not say
        mean, variance, training = arguments(node)[3:6]
        return training and (mean is not None or variance is not None)
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and node.target is not aten.detach_.default


def is_functional(program: ExportedProgram) -> bool:
    """Only then are a copy and its original interchangeable. `convert` always gives passes such a program."""
    modules = (part for part in program.graph_module.modules() if isinstance(part, fx.GraphModule))
    return not any(writes_in_place(node) for module in modules for node in module.graph.nodes)


def nested_programs(program: ExportedProgram) -> Iterator[ExportedProgram]:
    """The graph of each branch and loop as a program of its own, with an empty signature."""
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule) and module is not program.graph_module:
            nested = copy(program)
            nested._graph_module, nested._graph_signature = module, ExportGraphSignature([], [])
            yield nested


def infer_example(node: fx.Node) -> None:
    args, kwargs = fx.map_arg((node.args, node.kwargs), example)
    fakes = (example(other) for other in node.graph.nodes if "val" in other.meta)
    mode = next((fake.fake_mode for fake in fakes if hasattr(fake, "fake_mode")), None)
    with mode or torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def insert(before: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """A new call that counts as coming from the same line of source as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update(before.meta)
    infer_example(node)
    return node


def sizes(node: fx.Node) -> list[Any]:
    """A tensor's shape, as arguments for later calls."""
    after = node.next
    while after.op == "placeholder":
        after = after.next
    shape = enumerate(example(node).shape)
    return [size if isinstance(size, int) else insert(after, aten.sym_size.int, node, axis) for axis, size in shape]


def replace(program: ExportedProgram, replacements: Mapping[fx.Node, fx.Node]) -> None:
    """Swap nodes, given in the graph's order, all at once: a reader of thousands of them is then changed only once."""
    final: dict[fx.Node, fx.Node] = {}
    for old, new in replacements.items():
        final[old] = final.get(new, new)
    names = {old.name: new.name for old, new in final.items()}
    for spec in program.graph_signature.output_specs:
        if spec.arg.name in names:
            spec.arg = type(spec.arg)(names[spec.arg.name])  # type: ignore[call-arg]
    for user in dict.fromkeys(user for old in final for user in old.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda node: final.get(node, node))
    for old in final:
        program.graph.erase_node(old)


def finish(program: ExportedProgram, modified: bool) -> PassResult:
    if modified:
        program.graph.eliminate_dead_code()
        if needs_code.get():
            program.graph_module.recompile()
    return PassResult(modified)


def stored_tensor(program: ExportedProgram, target: str) -> Any:
    """A parameter, buffer or constant by its name in the module."""
    return program.state_dict[target] if target in program.state_dict else program.constants[target]


class Constants:
    """Evaluates the small tensors that depend on no input and on no buffer that changes."""

    def __init__(self, program: ExportedProgram) -> None:
        signature = program.graph_signature
        changed = {spec.target for spec in signature.output_specs}
        self._is_functional = cache(lambda: is_functional(program))
        self._values: dict[fx.Node, Tensor | None] = {}
        self._stored = {
            spec.arg.name: stored_tensor(program, spec.target)
            for spec in signature.input_specs
            if spec.kind is not InputKind.USER_INPUT and spec.target and spec.target not in changed
        }

    def __call__(self, node: fx.Node, depth: int = 32) -> Tensor | None:
        if node not in self._values:
            self._values[node] = self._evaluate(node, depth) if self._is_functional() and depth else None
        return self._values[node]

    def _evaluate(self, node: fx.Node, depth: int) -> Tensor | None:
        fake = node.meta.get("val")
        if not isinstance(fake, Tensor) or static_shape(node) is None or fake.numel() > _MOST_CONSTANT_ELEMENTS:
            return None
        if node.op == "placeholder":
            return self._stored.get(node.name)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", [torch.Tag.nondeterministic_seeded]):
            return None
        if any(self(operand, depth - 1) is None for operand in node.all_input_nodes):
            return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        with torch.no_grad():
            return node.target(*args, **kwargs)  # type: ignore[operator]
