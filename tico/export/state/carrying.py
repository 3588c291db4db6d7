"""Making torch.export see state. It follows only buffers that are written in place, so all state is made such."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils.hooks import RemovableHandle

from tico.errors import ExportError
from tico.export.state.finding import State, fix_for
from tico.export.state.flow import storage_of, tensors_in
from tico.passes.core.editing import arguments, stored_tensor, writes_in_place
from tico.support.memory import REGISTRIES, Memory, Path, is_registered, put, value_at

_RENEWED_BY_TORCH = {"_flat_weights", "_flat_weight_refs"}
"""A recurrent layer lists its parameters here, and does so again when a capture swaps them."""
_OF_A_GRAPH_MODULE = ("code", "graph", "meta")
"""No buffer can have these names in a captured program."""


def _as_buffer(module: nn.Module, state: State) -> Path:
    """Give the state a buffer of its own, named after its place, unless it has one. Returns the buffer's path."""
    home = next(filter(is_registered, state.paths), state.paths[0])
    old = value_at(module, home)
    new = old.detach().clone(memory_format=torch.contiguous_format)
    if is_registered(home):
        put(module, home, nn.Parameter(new, old.requires_grad) if home[-2] == "_parameters" else new)
        return home
    depth = next(depth for depth in range(0, len(home) + 1, 2) if home[depth] != "_modules")
    owner, keys = value_at(module, home[:depth]), home[depth:]
    name = "_".join(str(key) for key in keys if key not in REGISTRIES).replace(".", "_")
    if len(keys) == 1 and name not in _OF_A_GRAPH_MODULE:
        del vars(owner)[name]
    while hasattr(owner, name):
        name += "_"
    owner._buffers[name] = new
    return (*home[:depth], "_buffers", name)


class Carrier:
    """Hooks around a traced call. They put each state in its place before it, and write its new value back after it.

    It changes the module for good, so use it within `restored`.
    """

    def __init__(self, module: nn.Module, states: Sequence[State] = ()) -> None:
        self._module = module
        self._states = [(state, _as_buffer(module, state)) for state in states]
        self._entered: list[tuple[Memory, list[Tensor]] | None] = []
        self.saw_changes = False

    @contextmanager
    def around(self, root: nn.Module) -> Iterator[None]:
        """`root` is what is traced: the module, or a stand-in for one of its methods."""
        # torch's own hook for assigned buffers takes a submodule's buffer for the root's, and gets a swap wrong.
        idle = patch("torch.export._trace.register_buffer_assignment_hook", lambda *_: RemovableHandle(OrderedDict()))
        with idle, root.register_forward_pre_hook(self._enter, prepend=True), root.register_forward_hook(self._leave):
            yield

    def _enter(self, *_: Any) -> None:
        if self._entered:  # the module calls itself
            self._entered.append(None)
            return
        buffers = [value_at(self._module, home) for _, home in self._states]
        self._entered.append((Memory(self._module), buffers))
        for (state, home), buffer in zip(self._states, buffers):
            if home not in state.paths:  # the call is to find the module as it was written, without this buffer
                del value_at(self._module, home[:-1])[home[-1]]
            # The call may still use the old value after it has assigned the new one, as in a swap.
            value = buffer.clone() if state.is_reassigned else buffer
            for path in state.paths:
                put(self._module, path, value)

    def _leave(self, *_: Any) -> None:
        if (entered := self._entered.pop()) is None:
            return
        before, buffers = entered
        for (state, _home), buffer in zip(self._states, buffers):
            if state.is_reassigned:
                # torch mixes up its outputs if two buffers get one tensor, hence the clone.
                buffer.copy_(_checked(state, buffer, value_at(self._module, state.paths[0])).clone())
        changes = Memory(self._module).changes_since(before)
        self.saw_changes |= any(_RENEWED_BY_TORCH.isdisjoint(path) for path in changes)
        before.restore()


def _checked(state: State, old: Tensor, new: Any) -> Tensor:
    is_fixed = isinstance(new, Tensor) and all(map(is_concrete_int, new.shape))
    if not is_fixed or (new.shape, new.dtype) != (old.shape, old.dtype):
        raise ExportError(
            f"forward() gives {state.name} another type, or a shape with a dynamic dimension, and a later call reads "
            f"it.{state.line}\n{fix_for(state.line)}"
        )
    return new


def _written(node: fx.Node) -> list[Any]:
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    # A norm's schema does not say that it writes to its statistics.
    targets = [item for item, parameter in zip(arguments(node), parameters) if parameter.is_write] or node.args[3:5]
    return tensors_in(fx.map_arg(list(targets), lambda operand: operand.meta.get("val")))


def written_storages(module: torch.nn.Module) -> set[Any]:
    """The storages of the fake tensors that a graph, or one inside it, writes to in place."""
    nodes = (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)
    return {storage_of(fake) for node in nodes if writes_in_place(node) for fake in _written(node)}


def writes_to_constants(program: ExportedProgram) -> bool:
    """Whether it writes in place to a tensor that is neither a buffer, a parameter, an input, nor made by it."""
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    constants = [node.meta.get("val") for node, spec in inputs if spec.kind is InputKind.CONSTANT_TENSOR]
    storages = set(map(storage_of, tensors_in(constants)))
    return bool(storages) and not storages.isdisjoint(written_storages(program.graph_module))


def drop_second_names(program: ExportedProgram) -> None:
    """A module that is used twice has each buffer as two inputs, and reads one. torch cannot write to such a pair."""
    specs = program.graph_signature.input_specs
    inputs = zip(program.graph.find_nodes(op="placeholder"), specs)
    buffers = [
        (node, spec, id(stored_tensor(program, spec.target))) for node, spec in inputs if spec.kind is InputKind.BUFFER
    ]
    read = {tensor for node, _, tensor in buffers if node.users}
    unread = [(node, spec) for node, spec, tensor in buffers if not node.users and tensor in read]
    for node, spec in unread:
        program.graph.erase_node(node)
        specs.remove(spec)
        (program.state_dict if spec.persistent else program.constants).pop(spec.target)
    if unread:
        program.graph_module.recompile()
