"""PyTorch's side of a diagnosis: the model's ExportedProgram, run node by node."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind

from tico.comparison.expected import copied
from tico.export.capture.torch_export import capture, explain
from tico.ir import Entry, Value
from tico.ir.builder import inverse
from tico.passes.core.editing import stored_tensor
from tico.runtime.structure import bind, is_optional
from tico.support.arguments import Examples

Tensors = dict[str, Tensor]
"""By the name of the fx node, which is what `Value.origin` holds."""


def recapture(module: torch.nn.Module, entry: Entry, examples: Examples) -> ExportedProgram:
    """With the dynamic dimensions that the file has, since the names of the nodes depend on them."""
    args, kwargs = copied(examples)
    shapes, tensors = ShapesCollection(), bind(entry, args, kwargs)
    for place, parameter in enumerate(entry.parameters):
        if is_optional(entry, parameter):  # the file was captured with it
            if place < len(args):
                args = (*args[:place], tensors[parameter.tree.value], *args[place + 1 :])
            else:
                kwargs[parameter.name] = tensors[parameter.tree.value]
    for tensor, value in zip(tensors, entry.graph.inputs):
        if dynamic := {axis: Dim.AUTO for axis, dim in enumerate(value.shape) if not isinstance(dim, int)}:
            shapes[tensor] = dynamic
    dynamic_shapes = shapes.dynamic_shapes(module, args, kwargs) if len(shapes) else None
    with redirect_stdout(sys.stderr):
        return capture(module, args, kwargs, dynamic_shapes)[0]


class _Recorder(fx.Interpreter):
    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module, graph=program.graph)
        self.extra_traceback = False
        self.tensors: Tensors = {}

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, Tensor):
            self.tensors[n.name] = result
        return result


def run_program(program: ExportedProgram, inputs: Sequence[Tensor], calls: int = 1) -> list[tuple[list[Any], Tensors]]:
    """For each call in a row of a functional program: what stands for the Graph's outputs, and every tensor."""
    signature, runs = program.graph_signature, []
    placeholders = program.graph.find_nodes(op="placeholder")
    state: dict[Any, Tensor] = {}
    for _ in range(calls):
        given, arguments = iter(inputs), []
        for node, spec in zip(placeholders, signature.input_specs):
            if spec.kind is not InputKind.USER_INPUT:
                arguments.append(
                    state[spec.target] if spec.target in state else stored_tensor(program, str(spec.target))
                )
            else:
                is_tensor = isinstance(node.meta.get("val"), Tensor)
                arguments.append(next(given) if is_tensor else getattr(spec.arg, "value", None))
        recorder = _Recorder(program)
        try:
            with torch.no_grad():
                results = list(zip(signature.output_specs, recorder.run(*arguments, enable_io_processing=False)))
        except Exception as error:
            raise explain(error, "The captured program fails on these arguments") from error
        state |= {spec.target: item for spec, item in results if spec.kind is not OutputKind.USER_INPUT_MUTATION}
        outputs = [
            torch.as_tensor(item)
            for kind in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION)
            for spec, item in results
            if spec.kind is kind and not hasattr(spec.arg, "value")  # a constant is no output of the Graph
        ]
        runs.append((outputs, recorder.tensors))
    return runs


def counterpart(value: Value, tensors: Tensors) -> Tensor | None:
    """PyTorch's tensor in the order and shape of `value`, if there is one and it fits."""
    origin = value.origin
    if origin is None or origin.node not in tensors:
        return None
    tensor = tensors[origin.node]
    if origin.perm is not None:
        if sorted(origin.perm) != list(range(tensor.ndim)):
            return None
        tensor = tensor.permute(origin.perm)
    fits = tensor.numel() == value.numel if origin.reshaped else tensor.shape == value.shape
    return tensor.reshape(value.static_shape) if fits and tensor.dtype == value.dtype.to_torch() else None


def record(value: Value, tensor: Tensor, tensors: Tensors) -> None:
    """The inverse of `counterpart`, with which a run on cpu stands in for PyTorch."""
    origin = value.origin
    if origin is not None and not (origin.reshaped and origin.perm):
        tensors[origin.node] = tensor if origin.perm is None else tensor.permute(inverse(origin.perm))
