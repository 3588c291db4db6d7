"""`tico.convert_methods`: several methods of one module, as entry points that share its weights and state."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument

from tico.errors import ExportError, InputError
from tico.export.adapters import merged
from tico.export.capture.decompose import decomposed
from tico.export.capture.torch_export import Method, capture_methods, positional_names
from tico.export.convert import Passes, to_model
from tico.export.size_one import branches_at_one, copies_at_one, refuse_diverging_size_one
from tico.export.snapshots import Snapshots
from tico.ir import Model
from tico.ir.data import storage_key
from tico.ir.model import DEFAULT_ENTRY
from tico.passes.core.editing import stored_tensor
from tico.runtime.circle_model import CircleModel
from tico.support.arguments import split_examples
from tico.support.gc_tuning import few_collections
from tico.support.turns import one_at_a_time


@one_at_a_time
@few_collections()
def convert_methods(
    module: torch.nn.Module,
    examples: Mapping[str, Any],
    dynamic_shapes: Mapping[str, Any] | None = None,
    passes: Passes = None,
    *,
    disable: Collection[str] = (),
    trace_passes: bool = False,
) -> CircleModel:
    """Export several methods of a module into one file. Call one with `session.run(args, entry=NAME)`.

    Args:
        examples: For each method's name, its arguments or `(args, kwargs)`. A plain call runs the first.
        dynamic_shapes: For some of those names, what `tico.convert` takes.
        passes, disable, trace_passes: As in `tico.convert`.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, got {type(module).__name__}. Pass an instance of your model.")
    if not isinstance(examples, Mapping) or not examples:
        raise InputError('Give example arguments for each method by its name, as in {"encode": (x,), "decode": (y,)}.')
    dynamic_shapes = dynamic_shapes or {}
    if not isinstance(dynamic_shapes, Mapping) or not dynamic_shapes.keys() <= examples.keys():
        raise InputError(f"dynamic_shapes goes by the methods' names, which are: {', '.join(map(str, examples))}.")

    module = merged(module)
    methods = {
        name: Method(_with_forward(module, name), split_examples(examples[name]), dynamic_shapes.get(name))
        for name in examples
    }
    programs = {}
    with branches_at_one() as branches:
        for name, program in zip(methods, capture_methods(module, list(methods.values()))):
            branches += copies_at_one(program)
            programs[name] = decomposed(program, just_captured=True)
    changed = {
        storage_key(stored_tensor(program, spec.target))[0]: spec.target
        for program in programs.values()
        for spec in program.graph_signature.output_specs
        if spec.target and spec.kind is not OutputKind.USER_INPUT_MUTATION
    }
    model, snapshots = Model({}), Snapshots()
    for name, program in programs.items():
        _keep_as_state(program, changed)
        part = to_model(program, passes, disable, trace_passes, positional_names(methods[name].root), snapshots)
        model.entries[name], model.passes = part.main, part.passes
        model.state |= part.state
        if branches:
            refuse_diverging_size_one(methods[name].root, part, methods[name].examples, branches)
    return CircleModel(model)


def _with_forward(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """A shallow copy that has the module's own tensors under their own names, and the method as its `forward`."""
    method = getattr(module, name, None) if isinstance(name, str) else None
    if not inspect.ismethod(method):
        raise InputError(f"{type(module).__name__} has no method {name!r}. Name methods of the module itself.")
    if name == DEFAULT_ENTRY:
        return module
    twin = copy.copy(module)
    twin._forward_hooks, twin._forward_pre_hooks = OrderedDict(), OrderedDict()
    twin.forward = method
    return twin


def _keep_as_state(program: ExportedProgram, changed: Mapping[Any, str]) -> None:
    """Write back each tensor that only other methods change, so that no pass or converter takes it for a constant."""
    signature = program.graph_signature
    written = {spec.target for spec in signature.output_specs}
    (end,) = program.graph.find_nodes(op="output")
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder")):
        if spec.kind is InputKind.USER_INPUT or not spec.target or not (node.users or spec.target in written):
            continue
        name = changed.get(storage_key(stored_tensor(program, spec.target))[0])
        if name not in (None, spec.target):
            raise ExportError(f"{spec.target} shares memory with {name}, which a method changes. Keep only one.")
        if name is not None and name not in written:
            end.args = ((node, *end.args[0]),)
            signature.output_specs.insert(0, OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(node.name), name))
