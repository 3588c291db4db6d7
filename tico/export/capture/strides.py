"""`as_strided` sees how a tensor lies in memory, and a file takes every input as contiguous."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from tico.errors import ExportError, TicoWarning
from tico.export.capture.sources import source_of
from tico.export.registry import aten

_ALWAYS_CONTIGUOUS = (aten.contiguous.default, aten.linear.default, aten.mm.default, aten.bmm.default)


def _reader_of_an_input(program: ExportedProgram) -> fx.Node | None:
    """The first as_strided whose operand may lie as an input does. Most operators pass their operand's order on."""
    inputs = set(program.graph_signature.user_inputs)
    follow = {node for node in program.graph.find_nodes(op="placeholder") if node.name in inputs}
    for node in program.graph.nodes:
        if follow.isdisjoint(node.all_input_nodes):
            continue
        if node.op == "call_function" and "as_strided" in str(node.target) and node.args[0] in follow:
            return node
        if node.target not in _ALWAYS_CONTIGUOUS and node.kwargs.get("memory_format") is not torch.contiguous_format:
            follow.add(node)
    return None


def check_strides(program: ExportedProgram, examples: Iterable[Any], stacklevel: int) -> None:
    """Refuse examples that the file would see otherwise than PyTorch, and warn that later inputs may be such."""
    if (node := _reader_of_an_input(program)) is None:
        return
    source = source_of(node)
    cause = (
        f"The model uses as_strided ({source}: {source.text}), whose result depends on how an input lies in memory, "
        "and a file takes every input as contiguous."
    )
    if any(isinstance(x, Tensor) and (not x.is_contiguous() or x.storage_offset()) for x in examples):
        raise ExportError(f"{cause} Pass examples that are contiguous clones.")
    message = f"{cause} For a transposed or sliced input, it gives what PyTorch gives for a contiguous clone."
    warnings.warn(message, TicoWarning, stacklevel=stacklevel)
