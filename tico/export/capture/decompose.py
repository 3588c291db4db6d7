"""Bringing a program down to operators that have converters, with every change in place made explicit."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import tico.export.capture.aten_decompositions  # noqa: F401 (they register themselves)
from tico.errors import TicoWarning
from tico.export import converters  # noqa: F401 (they register themselves)
from tico.export.capture.fast_decompose import fast_decompose, is_ready
from tico.export.capture.higher_order import constants_spelled_out, stand_in_for
from tico.export.capture.in_place import NeedsSecondTrace, is_idle_dropout
from tico.export.capture.torch_export import explain, quiet_torch
from tico.export.conditions import restore_guards
from tico.export.quantized.operators import register_loaded_operators
from tico.export.registry import ATEN_DECOMPOSITIONS, CONVERTERS, aten
from tico.export.sizes import selecting  # noqa: F401 (it registers converters)
from tico.passes.core.editing import example, insert, writes_in_place

_Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_SAFE_SPLITS = {
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


@cache
def _torch_decompositions() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()


def _can_be_kept(operator: Any) -> bool:
    """The second trace cannot keep a composite operator that may return its input or a view of it."""
    may_alias = any(argument.alias_info for argument in operator._schema.arguments)
    may_alias |= torch.Tag.maybe_aliasing_or_mutating in operator.tags
    return not (may_alias and operator._can_decompose())


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    known = _torch_decompositions() | ATEN_DECOMPOSITIONS
    return {op: function for op, function in known.items() if op not in CONVERTERS or not _can_be_kept(op)}


def _for_hidden_writes(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """A norm that updates its statistics has a converter, but only its decomposition shows the update."""
    writers = {node.target for node in program.graph.nodes if writes_in_place(node)}
    return {op: function for op, function in _torch_decompositions().items() if op in writers}


def _as_view(node: fx.Node) -> _Call | None:
    """For a call that gives a view in PyTorch and a copy in the second trace, one that gives a view in both."""
    if is_idle_dropout(node):
        return aten.alias.default, (node.all_input_nodes[0],), {}
    return (_SAFE_SPLITS[node.target], node.args, node.kwargs) if node.target in _SAFE_SPLITS else None


@contextmanager
def _stand_ins(program: ExportedProgram) -> Iterator[None]:
    """Swap in the calls of `_as_view` and of `higher_order` for a while, which the second trace can follow."""
    modules = [part for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    views = {node: call for node in nodes if (call := _as_view(node))} if any(map(writes_in_place, nodes)) else {}
    views |= {node: call for node in nodes if (call := stand_in_for(node))}
    before = {node: (node.target, node.args, node.kwargs) for node in views}

    def become(calls: dict[fx.Node, _Call]) -> None:
        for node, call in calls.items():
            node.target, node.args, node.kwargs = call
        for module in modules if calls else ():
            module.recompile()

    try:
        become(views)
        yield
    finally:
        become(before)


def _copy_returned_rows(program: ExportedProgram) -> None:
    """The second trace fails on a result that is a view at a place that a tensor gives, as in `return cache[i]`."""
    (end,) = program.graph.find_nodes(op="output")
    for node in end.all_input_nodes:
        fake = node.meta.get("val")
        if getattr(fake, "layout", None) is torch.strided and free_unbacked_symbols(example(node).storage_offset()):
            copy = insert(end, aten.clone.default, node)
            copy.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
            end.replace_input_with(node, copy)
            program.graph_signature.replace_all_uses(node.name, copy.name)
            program.graph_module.recompile()


def _without_second_trace(program: ExportedProgram) -> ExportedProgram | None:
    if all(map(is_ready, program.graph.nodes)):
        return program
    try:
        with quiet_torch():
            return fast_decompose(program)
    except NeedsSecondTrace:
        return None
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:  # a private part of torch has changed
        message = f"The export takes longer, since torch {torch.__version__} has to trace the model twice: {error!r}."
        warnings.warn(f"{message} The result is still right. Please report this.", TicoWarning, stacklevel=4)
        return None


def _traced_again(program: ExportedProgram) -> ExportedProgram:
    try:
        with quiet_torch(), _stand_ins(program), constants_spelled_out(program.graph_module):
            return program.run_decompositions(decomposition_table() | _for_hidden_writes(program))
    except Exception as error:
        raise explain(error, "torch cannot decompose the captured model") from error


def decomposed(program: ExportedProgram, *, just_captured: bool) -> ExportedProgram:
    """Return a decomposed program that passes may change. One that was `just_captured` seldom needs a second trace.

    Any other always does, since its fake tensors may no longer show which of them share memory.
    """
    register_loaded_operators()
    if just_captured:
        _copy_returned_rows(program)
    else:
        restore_guards(program)
    program = (_without_second_trace(program) if just_captured else None) or _traced_again(program)
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
    return program
